"""The errors of the history. No message contains patient data or a password."""

from lungserve import LungserveError


class HistoryError(LungserveError):
    """The database cannot be opened or used, or an export cannot be written."""

    kind = "unavailable"


class CaseNotFoundError(LungserveError):
    kind = "not_found"

    def __init__(self) -> None:
        super().__init__("There is no such case. It may have been deleted, or have expired.")


class DiagnosisError(LungserveError):
    """The diagnosis is none of the model's classes."""

    kind = "bad_request"
