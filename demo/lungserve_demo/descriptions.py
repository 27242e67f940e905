"""The text that the web UI shows for a result."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import Literal, NamedTuple

from lungserve import Failure, Prediction, ServerError
from lungserve.model_card import Stage
from lungserve_gateway.outputs.display_names import format_label, is_undecided

_TEXT_BY_ERROR_KIND = {
    "not_applicable": (
        "Not analysed: unsupported image",
        "Check the file and the modality above, or drop another scan.",
    ),
    "unreadable": (
        "Not analysed: unreadable file",
        "Export it again from its source, as DICOM, PNG or JPEG.",
    ),
    "too_large": ("Not analysed: too large", "Export a smaller image or a shorter clip."),
    "overloaded": ("No result: the server is busy", "Wait a moment, then try again."),
    "timeout": (
        "No result: the server is too slow",
        "Try again. If a large volume keeps failing, restart with a longer --timeout.",
    ),
}
_OUTAGE_TEXT = (
    "No result: the server is down",
    "This says nothing about your file. Try again; if it lasts, tell the service's operator.",
)
_ABSTENTION_ADVICE = (
    "On cases like this one the model is often wrong. Have a clinician read the scan, "
    "or choose “Always decide” to see which way it leans."
)
_PARTIAL_ADVICE = "Drop all slices of the series together, or its directory or ZIP archive."


class Description(NamedTuple):
    """`category` is also the CSS class of the result."""

    category: Literal["finding", "normal", "negative", "undecided", "rejection", "outage"]
    headline: str
    advice: str = ""


def describe_result(result: Prediction | Failure) -> Description:
    if isinstance(result, Failure):
        text = _TEXT_BY_ERROR_KIND.get(result.error.kind, _OUTAGE_TEXT)
        return Description(
            "outage" if isinstance(result.error, ServerError) else "rejection", *text
        )
    headline = format_label(result.label)
    if result.is_partial:
        # Not the label's text alone: an abstention here is no close call, and cannot be overridden.
        if is_undecided(result):
            return Description("undecided", "Incomplete series: no decision", _PARTIAL_ADVICE)
        return Description("finding", f"Incomplete series: {headline}", _PARTIAL_ADVICE)
    if is_undecided(result):
        return Description("undecided", headline, _ABSTENTION_ADVICE)
    if result.label == "normal":
        return Description("normal", headline)
    # A CT without COVID-19 may show another disease, so it is not styled as normal.
    is_negative = any(result.label in stage.negative for stage in result.card.stages[:1])
    return Description("negative" if is_negative else "finding", headline)


def count_headlines(results: Iterable[Prediction | Failure]) -> list[tuple[str, int]]:
    """Count by the part of the headline before its colon, the most frequent first."""
    headlines = (describe_result(result).headline.partition(":")[0] for result in results)
    return Counter(headlines).most_common()


def format_input_name(result: Prediction | Failure) -> str:
    """Include the directories, as every patient's export has an IM0001."""
    if not result.series:
        return result.path or "Unnamed file"
    first = result.frame_scores[0].path if isinstance(result, Prediction) else None
    series = f"CT series with {PurePath(first).name}" if first else f"CT series {result.series}"
    return series if result.path == "." else f"{result.path}: {series}"


def was_stage_reached(stage: Stage, prediction: Prediction) -> bool:
    """A stage was reached if it covers all the classes that the label leaves possible."""
    possible = {prediction.label}
    for other in prediction.card.stages:
        if other.undecided == prediction.label:
            possible = {*other.positive, *other.negative}
    return possible <= {*stage.positive, *stage.negative}
