"""The SCP: answers C-ECHO, and writes C-STORE instances into the spool."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from pydicom import Dataset, uid
from pynetdicom import ALL_TRANSFER_SYNTAXES, build_context, evt
from pynetdicom.association import Association
from pynetdicom.events import Event
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import uid_to_service_class

from lungserve import NotApplicableError
from lungserve.imaging.dicom.header import get_group_key, get_modality, read_header
from lungserve_gateway.outputs.dicom_source import (
    NoStudyError,
    compute_digest,
    compute_series_digest,
)
from lungserve_gateway.pacs import pynetdicom_patches as patches
from lungserve_gateway.pacs.metrics import PacsMetrics
from lungserve_gateway.pacs.settings import PacsError, PacsSettings
from lungserve_gateway.pacs.spool import SERIES_PREFIX, Spool

logger = logging.getLogger(__name__)

# An SCU whose transfer failed usually retries, but only after a delay of its own.
_UNFINISHED_QUIET_PERIODS = 10
_MAX_ASSOCIATIONS = 64
_VERIFICATION_SOP_CLASS = "1.2.840.10008.1.1"
_READABLE_SYNTAXES = {
    *uid.UncompressedTransferSyntaxes,
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
    *uid.RLETransferSyntaxes,
    *uid.MPEGTransferSyntaxes,
} - {uid.JPEG2000MC, uid.JPEG2000MCLossless}
# Uncompressed, then lossless: an SCU that is offered a lossy syntax may compress the image.
_PREFERRED_SYNTAXES = (
    *(uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian),
    *(uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.RLELossless),
)
_TRANSFER_SYNTAXES = [
    syntax
    for syntax in dict.fromkeys([*_PREFERRED_SYNTAXES, *ALL_TRANSFER_SYNTAXES])
    if syntax in _READABLE_SYNTAXES
]


class _Status(IntEnum):
    """PS3.4, table B.2-1."""

    SUCCESS = 0x0000
    OUT_OF_RESOURCES = 0xA700
    DOES_NOT_MATCH_SOP_CLASS = 0xA900
    CANNOT_UNDERSTAND = 0xC000


class _Response(NamedTuple):
    """`outcome` labels the `pacs_instances` metric."""

    status: _Status
    outcome: str
    error_comment: str = ""


_SPOOL_FULL = _Response(_Status.OUT_OF_RESOURCES, "spool_full", "The spool or its disk is full.")


class StorageScp:
    def __init__(self, settings: PacsSettings, spool: Spool, metrics: PacsMetrics) -> None:
        self._settings, self._spool, self._metrics = settings, spool, metrics
        self._open_series: WeakKeyDictionary[Association, str] = WeakKeyDictionary()
        # These lost an instance that the spool could not record, so their series stay unfinished.
        self._lossy_associations: WeakSet[Association] = WeakSet()

    @contextmanager
    def listen(self) -> Iterator[int]:
        """Accept associations until the block ends. Yield the port."""
        settings = self._settings
        entity = patches.create_application_entity(settings.ae_title)
        entity.maximum_associations = _MAX_ASSOCIATIONS
        entity.add_supported_context(_VERIFICATION_SOP_CLASS)
        with patches.receive_into_directory(self._spool.root / "incoming"):
            try:
                server = entity.start_server(
                    (settings.host, settings.port),
                    block=False,
                    ssl_context=settings.tls.scp if settings.tls else None,
                    evt_handlers=[
                        (evt.EVT_CONN_OPEN, patches.configure_socket),
                        (evt.EVT_REQUESTED, self._negotiate_association),
                        (evt.EVT_C_STORE, self._handle_store),
                        (evt.EVT_RELEASED, lambda event: self._finish_series(event.assoc)),
                    ],
                )
            except OSError as error:
                raise PacsError(
                    f"cannot listen on {settings.host}:{settings.port} ({error.strerror}). "
                    "Check --host and --port."
                ) from error
            assert server
            try:
                yield server.server_address[1]
            finally:
                server.shutdown()
                patches.close_associations(entity.active_associations)

    def schedule_job(self, job: str, extra_delay_s: float = 0) -> None:
        """Queue an image at once, and a series after the time that more slices may take."""
        if job.startswith(SERIES_PREFIX):
            period_count = _UNFINISHED_QUIET_PERIODS if self._spool.is_unfinished(job) else 1
            extra_delay_s += period_count * self._settings.quiet_period_s
        self._spool.queues["waiting"].put(job, extra_delay_s)

    def _negotiate_association(self, event: Event) -> None:
        """Only this handler adds the storage contexts, so an exception in it admits nobody."""
        association, scu, allow_list = event.assoc, event.assoc.requestor, self._settings.allow_list
        ae_title = getattr(scu.primitive, "calling_ae_title", "")
        if allow_list and not any(entry.matches(ae_title, scu.address) for entry in allow_list):
            logger.warning("Rejected %r at %s, which is not in --allow.", ae_title, scu.address)
            self._metrics.rejected_associations.inc()
            # Rejected-permanent, by the service-user, calling-AE-title-not-recognized.
            association.acse.send_reject(0x01, 0x01, 0x03)
            association.kill()
            return
        # pynetdicom would copy a static list of all SOP classes for each association.
        syntaxes = _order_transfer_syntaxes(scu.requested_contexts)
        association.acceptor.supported_contexts = [
            build_context(name, syntaxes)
            for name in {context.abstract_syntax or "" for context in scu.requested_contexts}
            if name == _VERIFICATION_SOP_CLASS or uid_to_service_class(name) is StorageServiceClass
        ]

    def _handle_store(self, event: Event) -> Dataset:
        status, outcome, error_comment = self._store_instance(event)
        self._metrics.instances.labels(outcome).inc()
        response = Dataset()
        response.Status = int(status)
        if error_comment:
            ae_title = event.assoc.requestor.ae_title
            logger.warning("Refused an instance from %s. %s", ae_title, error_comment)
            response.ErrorComment = error_comment
        return response

    def _store_instance(self, event: Event) -> _Response:
        file, association = event.dataset_path, event.assoc
        if patches.is_truncated(event):
            self._lossy_associations.add(association)
            return _SPOOL_FULL
        try:
            job, instance, outcome = _identify_instance(file)
        except NoStudyError as error:
            return _Response(_Status.DOES_NOT_MATCH_SOP_CLASS, "invalid", str(error))
        except Exception:
            # On a damaged header, the parser raises nearly every built-in type, and quotes it.
            return _Response(_Status.CANNOT_UNDERSTAND, "invalid", "Its header cannot be read.")
        if not job:
            return _Response(_Status.SUCCESS, outcome)
        is_series = job.startswith(SERIES_PREFIX)
        if self._open_series.get(association) != job:
            self._finish_series(association)
        try:
            self._spool.add_instance(file, job, instance, is_series=is_series)
        except OSError:
            if is_series:
                self._record_refusal(association, job, instance)
            return _SPOOL_FULL
        if is_series:
            self._open_series[association] = job
        self.schedule_job(job)
        return _Response(_Status.SUCCESS, outcome)

    def _record_refusal(self, association: Association, job: str, instance: str) -> None:
        try:
            # Only the first refusal postpones the job, or retries would keep the spool full.
            if self._spool.mark_refused(job, instance):
                self.schedule_job(job)
        except OSError:
            self._lossy_associations.add(association)

    def _finish_series(self, association: Association) -> None:
        job = self._open_series.pop(association, None)
        if job and association not in self._lossy_associations:
            self._spool.mark_transfer_finished(job)
            self.schedule_job(job)


def _identify_instance(file: Path) -> tuple[str, str, str]:
    """Return the job ("" for an ignored instance), the instance's digest and the outcome."""
    with file.open("rb") as stream:
        header, _ = read_header(stream)
        group_key = get_group_key(stream, alone=file)
    if group_key is None:
        return "", "", "ignored"
    series = compute_series_digest(header)
    instance = compute_digest(series, header.SOPInstanceUID)
    try:
        get_modality(header)
    except NotApplicableError as error:
        # One job for each series and reason, so that an MR series gets one report, not hundreds.
        return SERIES_PREFIX + compute_digest(series, error), instance, "not_applicable"
    return f"image-{instance}" if group_key == file else SERIES_PREFIX + series, instance, "stored"


def _order_transfer_syntaxes(requested: list[PresentationContext]) -> list[str]:
    """Put first the lossless compressions that the SCU proposes first, as its files have them.

    Otherwise the SCU would decompress them, and may turn truncated data into valid pixels.
    """
    native = {syntax for context in requested for syntax in context.transfer_syntax[:1]}
    lossless = native.intersection(_PREFERRED_SYNTAXES) - set(uid.UncompressedTransferSyntaxes)
    return sorted(_TRANSFER_SYNTAXES, key=lambda syntax: syntax not in lossless)
