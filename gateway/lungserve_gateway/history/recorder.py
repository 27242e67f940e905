"""Stores cases and counts failures. A prediction is returned even if it cannot be stored."""

import logging
from dataclasses import dataclass, fields
from typing import Any

from lungserve import Prediction
from lungserve.imaging.decoding import Source
from lungserve.utils.logging import format_traceback_without_message
from lungserve_gateway.history.case_builder import build_case
from lungserve_gateway.history.cases import Channel, NewCase
from lungserve_gateway.history.errors import HistoryError
from lungserve_gateway.history.store import History
from lungserve_gateway.metrics import Metrics

NOT_STORED_WARNING = "This case could not be stored in the history. Send it again to store it."

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class RecordedPrediction(Prediction):
    """A prediction with the ID of its case, or with None and a warning if it was not stored."""

    case: str | None = None

    def __post_init__(self) -> None:
        # Also runs in `decide_again`, which rebuilds the warnings.
        if self.case is None and NOT_STORED_WARNING not in self.warnings:
            object.__setattr__(self, "warnings", (NOT_STORED_WARNING, *self.warnings))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"case": self.case}


class CaseRecorder:
    def __init__(self, history: History, metrics: Metrics) -> None:
        self._history = history
        self._writes = metrics.create_outcome_counter(
            "history_writes", "Attempts to store a case.", ("recorded", "failed")
        )

    def record_prediction(
        self, source: Source, prediction: Prediction, channel: Channel
    ) -> RecordedPrediction:
        values = {field.name: getattr(prediction, field.name) for field in fields(prediction)}
        try:
            new_case = build_case(source, prediction, channel)
            case_id = new_case.case.id if self.save_case(new_case) else None
        except Exception as error:
            self._report_failure(format_traceback_without_message(error))
            case_id = None
        return RecordedPrediction(**values, case=case_id)

    def save_case(self, new_case: NewCase) -> bool:
        """Return whether the database stored the case."""
        try:
            self._history.save_case(new_case)
        except HistoryError as error:
            self._report_failure(str(error))
            return False
        self._writes.labels("recorded").inc()
        return True

    def _report_failure(self, cause: str) -> None:
        logger.error("A case was not recorded. %s", cause)
        self._writes.labels("failed").inc()
