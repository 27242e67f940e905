"""Turns probabilities into a label, in serving and in evaluation alike."""

from collections.abc import Mapping, Sequence

from lungserve.imaging.frames import Form
from lungserve.model_card import Band, Card, Stage

DEFAULT_OPERATING_POINT = "cautious"

type Thresholds = Mapping[str, float | tuple[float, float]]


class OptionError(ValueError):
    """An operating point, a stage name or a threshold is invalid."""


def select_bands(
    card: Card, operating_point: str, thresholds: Thresholds | None = None, form: Form = "still"
) -> dict[str, Band]:
    """Return each stage's band: from `thresholds` if given there, else from `operating_point`."""
    bands = {}
    for stage in card.stages:
        if operating_point not in stage.bands:
            raise OptionError(
                f"model {card.name} has no operating point {operating_point!r}; "
                f"choose from {', '.join(stage.bands)}"
            )
        available = stage.bands | stage.volume_bands if form == "volume" else stage.bands
        bands[stage.name] = available[operating_point]
    return bands | {
        name: band for name, band in parse_thresholds(thresholds or {}).items() if name in bands
    }


def parse_thresholds(thresholds: Thresholds) -> dict[str, Band]:
    """Convert each threshold or `(low, high)` pair to a band, or raise `OptionError`."""
    bands = {}
    for name, value in thresholds.items():
        low, high = value if isinstance(value, tuple | list) else (value, value)
        if not 0 <= low <= high <= 1:
            raise OptionError(
                f"the thresholds of stage {name!r} need 0 <= low <= high <= 1, not {value}"
            )
        bands[name] = Band(low=low, high=high)
    return bands


def compute_stage_score(stage: Stage, probabilities: Mapping[str, float]) -> float:
    """Return P(positive | positive or negative) for the classes of `stage`."""
    positive = sum(probabilities[name] for name in stage.positive)
    total = positive + sum(probabilities[name] for name in stage.negative)
    return positive / total if total else 0.5


def decide_label(
    card: Card,
    probabilities: Mapping[str, float],
    bands: Mapping[str, Band],
    members: Sequence[Mapping[str, float]] = (),
) -> str:
    """Narrow the classes stage by stage. Where no stage is left, the most probable one wins.

    `members` holds the probabilities of each member of an ensemble.
    """
    remaining = card.classes
    for stage in card.stages:
        if set(remaining) != {*stage.positive, *stage.negative}:
            continue
        score, band = compute_stage_score(stage, probabilities), bands[stage.name]
        members_disagree = (
            band.unanimous
            and len({compute_stage_score(stage, member) >= 0.5 for member in members}) > 1
        )
        if members_disagree or band.low <= score < band.high:
            return stage.undecided
        remaining = stage.positive if score >= band.high else stage.negative
    return max(remaining, key=probabilities.__getitem__)
