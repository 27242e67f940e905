"""Records what was reported on a job, to tell a duplicate from a late or changed instance."""

import hashlib
from collections.abc import Mapping, Set
from enum import Enum, auto
from pathlib import Path

from pydantic import BaseModel
from pydicom import uid

from lungserve.imaging.dicom.header import read_header


class Arrival(Enum):
    """How a set of instances relates to the earlier reports on its job."""

    DUPLICATE = auto()
    # It holds every instance reported so far, so its report replaces the earlier ones.
    COMPLETE = auto()
    # It holds new instances, but lacks some that were reported and have left the spool.
    LATE = auto()


class Receipt(BaseModel):
    """A stored format. Instances are named by digest, and reports by SOP Instance UID."""

    # The instances for which each report with a finding still holds.
    reports: dict[str, frozenset[str]] = {}
    not_analysed_reports: set[str] = set()
    # By instance. Receipts of 0.3.0 have none, so the first checksum seen counts as unchanged.
    pixel_checksums: dict[str, str] = {}

    def update_checksums(self, checksums: Mapping[str, str]) -> None:
        """Store `checksums`, and treat each instance whose pixels have changed as unreported."""
        known = self.pixel_checksums
        changed = {name for name, value in checksums.items() if known.get(name, value) != value}
        self.reports = {report: covered - changed for report, covered in self.reports.items()}
        known.update(checksums)

    def classify_arrival(self, instances: Set[str]) -> Arrival:
        if any(instances <= covered for covered in self.reports.values()):
            return Arrival.DUPLICATE
        reported = frozenset[str]().union(*self.reports.values())
        if instances >= reported:
            return Arrival.COMPLETE
        return Arrival.DUPLICATE if instances <= reported else Arrival.LATE


def compute_pixel_checksum(file: Path) -> str:
    """Hash the stored pixel data. A PACS may edit the attributes or the VR encoding before it."""
    with file.open("rb") as stream:
        header, pixels = read_header(stream)
        is_implicit_vr = header.file_meta.TransferSyntaxUID == uid.ImplicitVRLittleEndian
        # Skips the element's tag, VR and length.
        pixels.read(8 if is_implicit_vr else 12)
        checksum = hashlib.sha256()
        while chunk := pixels.read(2**20):
            checksum.update(chunk)
    return checksum.hexdigest()[:32]
