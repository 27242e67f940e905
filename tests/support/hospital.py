"""Generated studies, a Storage SCU, and a Storage SCP that stands in for the archive."""

import copy
import re
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pydicom
from pydicom import uid
from pynetdicom import AE, evt

from lungserve_gateway.pacs.pynetdicom_patches import configure_socket, disable_request_polling
from support.commands import skip_or_fail, start_lungserve
from support.images import make_dicom_dataset

REPORT, CAPTURE = uid.EnhancedSRStorage, uid.SecondaryCaptureImageStorage
NAME, PATIENT = "Zzyzx^Quentin", "MRN-778899"
# The fewest slices of `make_ct_series` that cover the whole lungs.
COMPLETE_SLICE_COUNT = 12


def find_program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return path or skip_or_fail(f"{name} on PATH")


def make_study_attributes():
    return {
        "PatientName": NAME,
        "PatientID": PATIENT,
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
    }


def make_radiograph(pixels, **attributes):
    """Return a CR image, of a new study unless `attributes` name one."""
    defaults = make_study_attributes() | {
        "SOPClassUID": uid.ComputedRadiographyImageStorage,
        "Modality": "CR",
        "SOPInstanceUID": uid.generate_uid(),
    }
    return make_dicom_dataset(pixels, **defaults | attributes)


def make_ct_series(shared, slice_count=COMPLETE_SLICE_COUNT, **attributes):
    """Return a new study of two real slices through the lungs, repeated every 20 mm."""
    samples = [pydicom.dcmread(shared / f"samples/dicom/ct_chest_slice{n}.dcm") for n in (0, 1)]
    attributes = make_study_attributes() | {"Modality": "CT"} | attributes
    slices = [copy.deepcopy(samples[index % 2]) for index in range(slice_count)]
    for index, dataset in enumerate(slices):
        dataset.update(attributes)
        dataset.SOPInstanceUID = dataset.file_meta.MediaStorageSOPInstanceUID = uid.generate_uid()
        dataset.ImagePositionPatient = [0, 0, 20 * index]
    return slices


def save_datasets(directory, *datasets):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{dataset.SOPInstanceUID}.dcm" for dataset in datasets]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths


def request_association(port, datasets, calling_ae_title="SCANNER", **options):
    entity = AE(calling_ae_title)
    for context in {(item.SOPClassUID, item.file_meta.TransferSyntaxUID) for item in datasets}:
        entity.add_requested_context(*context)
    handlers = [(evt.EVT_CONN_OPEN, configure_socket), (evt.EVT_CONN_OPEN, disable_request_polling)]
    return entity.associate("127.0.0.1", port, evt_handlers=handlers, **options)


def send_instances(port, *datasets, **options):
    """Return the C-STORE status of each instance, or None where there was no response."""
    association = request_association(port, datasets, **options)
    statuses = [
        association.send_c_store(dataset).get("Status") if association.is_established else None
        for dataset in datasets
    ]
    association.release()
    return statuses


@contextmanager
def start_archive(port=0, sop_classes=(REPORT, CAPTURE), syntaxes=None, tls=None):
    """Yield its `port` and the `stored` datasets. `get_status(dataset)` decides its response."""
    archive = SimpleNamespace(stored=[], get_status=lambda dataset: 0)
    archive.find = lambda sop_class: [d for d in archive.stored if d.SOPClassUID == sop_class]

    def handle_store(event):
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        if (status := archive.get_status(dataset)) == 0:
            archive.stored.append(dataset)
        return status

    entity = AE("ARCHIVE")
    entity.maximum_pdu_size = 2**20
    for sop_class in sop_classes:
        entity.add_supported_context(sop_class, syntaxes)
    handlers = [(evt.EVT_C_STORE, handle_store)]
    server = entity.start_server(
        ("127.0.0.1", port), block=False, ssl_context=tls, evt_handlers=handlers
    )
    archive.port = server.server_address[1]
    try:
        yield archive
    finally:
        entity.shutdown()


@contextmanager
def start_pacs_command(spool, send_to, *arguments, port=0, env=None):
    """Yield the process of `lungserve pacs`, with its `port`, once it listens."""
    command = ["pacs", "--spool", spool, "--port", port, "--send-to", send_to]
    with start_lungserve(*command, "--quiet-period", 0.5, *arguments, env=env) as process:
        banner = process.stdout.readline()
        assert banner, process.stderr.read()
        process.port = int(re.search(r":(\d+)", banner)[1])
        yield process


def read_content_items(report):
    """Return lists of a report's values, by the meaning of their concept name."""
    items = {}
    for item in report.get("ContentSequence", []):
        name = item.ConceptNameCodeSequence[0].CodeMeaning
        if item.ValueType == "TEXT":
            items.setdefault(name, []).append(item.TextValue)
        elif item.ValueType == "CODE":
            items.setdefault(name, []).append(item.ConceptCodeSequence[0].CodeMeaning)
        elif item.ValueType == "NUM":
            items.setdefault(name, []).append(float(item.MeasuredValueSequence[0].NumericValue))
        items |= read_content_items(item)
    return items


def get_evidence_uids(report):
    return _get_referenced_uids(report.CurrentRequestedProcedureEvidenceSequence)


def get_predecessor_uids(report):
    return _get_referenced_uids(report.get("PredecessorDocumentsSequence", []))


def get_uids(datasets):
    return {dataset.SOPInstanceUID for dataset in datasets}


def list_spool_entries(spool, *directories):
    """By default, list the directories that hold patient data."""
    directories = directories or ("waiting", "staged", "outbox", "cases", "failed")
    return [path for directory in directories for path in (spool / directory).iterdir()]


def _get_referenced_uids(studies):
    series = [item for study in studies for item in study.ReferencedSeriesSequence]
    return {sop.ReferencedSOPInstanceUID for item in series for sop in item.ReferencedSOPSequence}
