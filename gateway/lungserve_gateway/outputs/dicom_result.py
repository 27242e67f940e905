"""The content that the Structured Report and the Secondary Capture share."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from lungserve import FrameScore, Prediction
from lungserve.imaging.dicom.header import MANUFACTURER
from lungserve_gateway.outputs.dicom_source import DicomSource, derive_uid
from lungserve_gateway.outputs.display_names import RESEARCH_ONLY, format_label

DISCLAIMER = f"Unverified. {RESEARCH_ONLY}"
NOT_ANALYSED = "Not analysed"
_SOFTWARE_VERSION = version("lungserve")


@dataclass(frozen=True, slots=True)
class DicomResult:
    """The outcome for one image or series.

    Attributes:
        prediction: Made with `heatmap=True`. None if the source was not analysed.
        predecessor_uids: The SOP Instance UIDs of the reports that this one replaces.
        rejection_reason: Why there is no prediction.
    """

    source: DicomSource
    prediction: Prediction | None
    operating_point: str = ""
    predecessor_uids: tuple[str, ...] = ()
    rejection_reason: str = ""

    @property
    def headline(self) -> str:
        return format_label(self.prediction.label) if self.prediction else NOT_ANALYSED

    @property
    def warnings(self) -> list[str]:
        texts = self.prediction.warnings if self.prediction else (self.rejection_reason,)
        return [to_ascii(text) for text in texts]

    def derive_series_uid(self, kind: str) -> str:
        return derive_uid(kind, "series", self.source.series_digest)

    def build_sop_arguments(self, kind: str, series_number: int) -> dict[str, Any]:
        """Return the arguments that highdicom takes for every SOP class."""
        return {
            "series_instance_uid": self.derive_series_uid(kind),
            # A placeholder: `encode_result` derives the UID from the finished content.
            "sop_instance_uid": derive_uid(kind),
            "series_number": series_number,
            "instance_number": self.source.instance_number,
            "series_description": f"lungserve {kind}, research only",
            "content_qualification": "RESEARCH",
            "manufacturer": MANUFACTURER,
            "manufacturer_model_name": MANUFACTURER,
            "software_versions": _SOFTWARE_VERSION,
        }


def format_frame_numbers(prediction: Prediction, frames: Sequence[FrameScore]) -> str:
    """Count from 1, as a viewer does."""
    numbers = ", ".join(str(frame.number + 1) for frame in frames)
    plural = "s" * (len(frames) > 1)
    if prediction.modality == "ct":
        return f"slice{plural} {numbers} from the feet"
    return f"frame{plural} {numbers}"


def to_ascii(text: str) -> str:
    """A result has its source's character set, and only ASCII is part of every character set."""
    decomposed = unicodedata.normalize("NFKD", " ".join(text.replace("\\", "/").split()))
    unaccented = "".join(char for char in decomposed if not unicodedata.combining(char))
    return unaccented.encode("ascii", "replace").decode()
