"""Turns each job of the spool into DICOM objects, a receipt and a case."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from lungserve import (
    Failure,
    LungserveError,
    NotApplicableError,
    Prediction,
    Series,
    ServerError,
    UnreadableError,
)
from lungserve.imaging.dicom.header import get_modality
from lungserve.utils.logging import format_traceback_without_message
from lungserve_gateway.history.case_builder import build_case
from lungserve_gateway.outputs.dicom_result import DicomResult
from lungserve_gateway.outputs.dicom_source import DicomSource, compute_digest
from lungserve_gateway.outputs.dicom_writer import encode_result
from lungserve_gateway.pacs.metrics import PacsMetrics
from lungserve_gateway.pacs.receipts import Arrival, Receipt, compute_pixel_checksum
from lungserve_gateway.pacs.settings import PacsSettings
from lungserve_gateway.pacs.spool import SERIES_PREFIX, Job, Spool
from lungserve_gateway.service import PredictionService, PredictOptions

logger = logging.getLogger(__name__)

INTERFACE = "pacs"
_MAX_CRASH_COUNT = 10
_READY_TIMEOUT_S = 2
# No caller is waiting, and a volume that times out starts again from its first slice.
_PREDICTION_TIMEOUT_S = 600
_LATE = (
    "these slices arrived or changed after the rest had been reported (send the whole series "
    "again for one result)"
)
_UNFINISHED = "slices may be missing, as the transfer did not end normally"


class InferenceWorker:
    """Several threads may `run` one instance."""

    def __init__(
        self, settings: PacsSettings, spool: Spool, metrics: PacsMetrics, service: PredictionService
    ) -> None:
        self._settings, self._spool = settings, spool
        self._metrics, self._service = metrics, service

    def run(self) -> None:
        queue = self._spool.queues["waiting"]
        while name := queue.get():
            outcome: str | None = "postponed"
            try:
                outcome = self._attempt_job(self._spool.snapshot_job(name))
            except ServerError as error:
                logger.warning("%s is postponed. %s", name, error)
            except OSError as error:
                logger.error("%s is postponed: cannot write the spool (%s).", name, error.strerror)
            # A panic in a Rust extension is not an `Exception`.
            except BaseException as error:
                traceback = format_traceback_without_message(error)
                logger.error("%s is postponed after %s", name, traceback)
            if outcome:
                self._metrics.inputs.labels(outcome).inc()
            queue.release(name, retry=outcome == "postponed")

    def _attempt_job(self, job: Job) -> str | None:
        """Return the outcome, or None if the job is empty or has changed since its snapshot."""
        spool, crash_count = self._spool, self._spool.get_crash_count(job.name)
        if not job.files:
            spool.commit_job(job, {})
            return None
        if crash_count >= _MAX_CRASH_COUNT:
            reason, outputs = f"Processing failed {crash_count} times.", {}
            # Building the report may be the very step that fails.
            with suppress(Exception):
                outputs = self._build_rejection(job, self._load_receipt(job), reason)
            return self._commit_job(job, "failed", outputs, reason)
        # Otherwise a kill during an outage would count against the job that waited for the server.
        self._service.client.wait_until_ready(_READY_TIMEOUT_S)
        # Counted in advance, as a segmentation fault in a decoder ends the process.
        spool.set_crash_count(job.name, crash_count + 1)
        try:
            outcome = self._process_job(job)
        except OSError, ServerError:
            spool.set_crash_count(job.name, crash_count)
            raise
        spool.set_crash_count(job.name, 0)
        return outcome

    def _process_job(self, job: Job) -> str | None:
        receipt, instances = self._load_receipt(job), frozenset(file.stem for file in job.files)
        arrival = receipt.classify_arrival(instances)
        if arrival is Arrival.DUPLICATE:
            return self._commit_job(job, "resent", self._encode_receipt(job, receipt))
        source = DicomSource.read(_get_input(job))
        prediction = self._predict(job, source)
        if isinstance(prediction, ServerError):
            raise prediction
        if isinstance(prediction, LungserveError):
            outputs = self._build_rejection(job, receipt, _describe_error(prediction))
            if isinstance(prediction, NotApplicableError):
                return self._commit_job(job, "not_applicable", outputs)
            return self._commit_job(job, "failed", outputs, str(prediction))

        is_late = arrival is Arrival.LATE
        if transfer_defect := _LATE if is_late else _UNFINISHED if job.is_unfinished else "":
            prediction = prediction.mark_partial(transfer_defect)
        predecessors = () if is_late else (*receipt.reports, *sorted(receipt.not_analysed_reports))
        result = DicomResult(source, prediction, self._settings.operating_point, predecessors)
        objects = {kind: encode_result(result, kind) for kind in self._settings.object_kinds}
        report = objects.get("report") or encode_result(result, "report")
        receipt.reports[report.sop_instance_uid] = instances
        outputs = {encoded.file_name: encoded.data for encoded in objects.values()}
        # A diagnosis of the whole chest must not become the label of a few slices.
        if self._service.recorder and not transfer_defect:
            outputs[f"{Path(report.file_name).stem}.case"] = _encode_case(job, prediction)
        return self._commit_job(job, "reported", outputs | self._encode_receipt(job, receipt))

    def _predict(self, job: Job, source: DicomSource) -> Prediction | LungserveError:
        try:
            get_modality(source.header)
        except NotApplicableError as error:
            return error
        options = PredictOptions(
            heatmap=True,
            operating_point=self._settings.operating_point,
            timeout_s=_PREDICTION_TIMEOUT_S,
        )
        # The case goes through the spool instead, to outlast an outage of the database.
        result = self._service.predict(_get_input(job), options, INTERFACE, save_case=False)
        return result.error if isinstance(result, Failure) else result

    def _build_rejection(self, job: Job, receipt: Receipt, reason: str) -> dict[str, bytes]:
        """Return a "not analysed" report and the receipt. The same report is sent only once."""
        arrival = receipt.classify_arrival({file.stem for file in job.files})
        predecessors = tuple(receipt.reports) if arrival is Arrival.COMPLETE else ()
        source = DicomSource.read(_get_input(job))
        result = DicomResult(source, None, predecessor_uids=predecessors, rejection_reason=reason)
        encoded = report = encode_result(result, "report")
        if report.sop_instance_uid in receipt.not_analysed_reports:
            return self._encode_receipt(job, receipt)
        if "report" not in self._settings.object_kinds:
            encoded = encode_result(result, "capture")
        receipt.not_analysed_reports.add(report.sop_instance_uid)
        return {encoded.file_name: encoded.data} | self._encode_receipt(job, receipt)

    def _commit_job(
        self, job: Job, outcome: str, outputs: dict[str, bytes], failure: str = ""
    ) -> str | None:
        if not self._spool.commit_job(job, outputs, failure):
            return None
        queued = ", ".join(name for name in outputs if name.endswith(".dcm")) or "nothing"
        level = logging.ERROR if failure else logging.INFO
        logger.log(level, "%s: %s. Queued %s.", job.name, outcome, queued)
        return outcome

    def _get_receipt_name(self, job: Job) -> str:
        return f"{compute_digest(job.name, self._settings.destination)}.receipt"

    def _load_receipt(self, job: Job) -> Receipt:
        stored = self._spool.read_receipt(self._get_receipt_name(job))
        receipt = Receipt.model_validate_json(stored or "{}")
        receipt.update_checksums({file.stem: compute_pixel_checksum(file) for file in job.files})
        return receipt

    def _encode_receipt(self, job: Job, receipt: Receipt) -> dict[str, bytes]:
        return {self._get_receipt_name(job): receipt.model_dump_json().encode()}


def _get_input(job: Job) -> Path | Series:
    return Series(job.name, job.files) if job.name.startswith(SERIES_PREFIX) else job.files[0]


def _describe_error(error: LungserveError) -> str:
    """Word `error` for a reader at the PACS: no spool names, decoder text or client options."""
    if isinstance(error, UnreadableError):
        return "The input cannot be decoded."
    message = re.sub(r"^(\S*[0-9a-f]{32}\S* )*", "The input ", str(error))
    return re.sub(r" If it is not \w+, name another modality\.", "", message)


def _encode_case(job: Job, prediction: Prediction) -> bytes:
    new_case = build_case(_get_input(job), prediction, "pacs")
    # With this ID, a series that is sent again with more slices remains one case.
    changes = {"id": compute_digest(job.name, prediction.model.version), "name": ""}
    new_case.case = new_case.case.model_copy(update=changes)
    return new_case.model_dump_json().encode()
