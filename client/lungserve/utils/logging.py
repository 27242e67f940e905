"""Log configuration for services. Patient data never reaches the log."""

import json
import logging
import os
import threading
import traceback
import warnings
from datetime import UTC, datetime

FORMAT_VARIABLE = "LUNGSERVE_LOG_FORMAT"

logger = logging.getLogger(__name__)


def configure_logging() -> None:
    """Log to standard error: as text, or as JSON lines if `LUNGSERVE_LOG_FORMAT` is `json`.

    Raises:
        ValueError: The variable has another value.
    """
    log_format = os.environ.get(FORMAT_VARIABLE) or "text"
    if log_format not in ("text", "json"):
        raise ValueError(f"{FORMAT_VARIABLE} must be text or json, not {log_format!r}")
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("lungserve", "lungserve_cli", "lungserve_deploy", "lungserve_gateway"):
        logging.getLogger(package).setLevel(logging.INFO)
    suppress_patient_data()


def suppress_patient_data() -> None:
    """Silence the decoders' logs, warnings and exceptions, which quote names, IDs and UIDs."""
    warnings.simplefilter("ignore")
    for name in ("highdicom", "nibabel", "pydicom", "pynetdicom"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    threading.excepthook = _log_thread_exception


def format_traceback_without_message(error: BaseException) -> str:
    """Return the type and stack of `error`. Its message is omitted, as it may quote an input."""
    return f"{type(error).__name__} in\n{''.join(traceback.format_tb(error.__traceback__))}"


class _Formatter(logging.Formatter):
    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage().rstrip(),
            "exception": format_traceback_without_message(error) if error else None,
        }
        present = {name: value for name, value in fields.items() if value}
        return json.dumps(present) if self._as_json else " ".join(present.values())


def _log_thread_exception(failure: threading.ExceptHookArgs) -> None:
    if failure.exc_value:
        logger.error("A thread ended with %s", format_traceback_without_message(failure.exc_value))
