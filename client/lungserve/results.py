"""The results that the client returns."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

from lungserve.errors import LungserveError
from lungserve.imaging.decoding import Source, get_series_uid, get_source_path
from lungserve.imaging.frames import Form
from lungserve.inference.thresholds import (
    DEFAULT_OPERATING_POINT,
    OptionError,
    Thresholds,
    decide_label,
    select_bands,
)
from lungserve.model_card import Band, Card, Modality
from lungserve.utils.timing import Step
from lungserve.utils.types import Array


class Box(NamedTuple):
    """A rectangle in pixels, from the top left."""

    x: int
    y: int
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class ModelVersion:
    name: str
    version: str


@dataclass(frozen=True, slots=True)
class FrameScore:
    """One frame of a clip, or one slice counted from the feet. A series' slice has a `path`."""

    number: int
    path: str | None
    probabilities: dict[str, float]
    # Both only on request: the plane that the model saw, and each class's activation over it.
    image: Array | None = field(default=None, repr=False, compare=False)
    heatmap: Array | None = field(default=None, repr=False, compare=False)
    # With them: the frame as decoded and downscaled, and the part of it that they span.
    original: Array | None = field(default=None, repr=False, compare=False)
    box: Box | None = field(default=None, repr=False, compare=False)

    def to_dict(self) -> dict[str, Any]:
        return {"number": self.number, "path": self.path, "probabilities": self.probabilities}


@dataclass(frozen=True, slots=True)
class Prediction:
    """The result for one image, clip or volume."""

    path: str | None
    modality: Modality
    label: str
    probabilities: dict[str, float]
    model: ModelVersion
    warnings: tuple[str, ...]
    novelty: float
    frame_scores: tuple[FrameScore, ...] = field(repr=False)
    most_suspicious: tuple[FrameScore, ...] = field(repr=False)
    series: str | None = None
    error: None = field(default=None, repr=False)
    _: KW_ONLY
    form: Form
    # The number of frames or slices that were not classified, by reason.
    left_out_counts: dict[str, int] = field(default_factory=dict, repr=False)
    # Why a CT volume may lack part of the lungs, each as a clause.
    partial_reasons: tuple[str, ...] = field(default=(), repr=False)
    # The card of the version that answered, and the band that each of its stages was given.
    card: Card = field(repr=False, compare=False)
    bands: dict[str, Band] = field(repr=False)
    # Each member's own probabilities, where an ensemble's card asks whether they agree.
    members: tuple[dict[str, float], ...] = field(repr=False)
    # In seconds. `infer` includes the network and Triton's queue.
    timings: dict[Step, float] = field(default_factory=dict, repr=False, compare=False)

    @property
    def frames(self) -> int:
        """The number of frames that the prediction is based on."""
        return len(self.frame_scores)

    @property
    def frames_left_out(self) -> int:
        """The number of frames or slices that were not classified."""
        return sum(self.left_out_counts.values())

    @property
    def is_partial(self) -> bool:
        """Whether this is an incomplete CT volume, which never has a negative label."""
        return bool(self.partial_reasons)

    def mark_partial(self, reason: str) -> Self:
        """Return the prediction for a series that the caller knows to be incomplete.

        Args:
            reason: A clause for the warning, such as "3 of its slices were not received".
        """
        partial = replace(self, partial_reasons=(*self.partial_reasons, reason))
        return partial._apply_bands(self.bands)

    def decide_again(
        self, operating_point: str = DEFAULT_OPERATING_POINT, thresholds: Thresholds | None = None
    ) -> Self:
        """Return the prediction under other thresholds, without inference.

        Args:
            operating_point: `cautious` or `screening`.
            thresholds: A threshold or a `(low, high)` band in 0..1, by stage of this model.

        Raises:
            ValueError: The operating point, a stage or a threshold is invalid.
        """
        bands = select_bands(self.card, operating_point, thresholds, self.form)
        if unknown := set(thresholds or {}) - set(bands):
            raise OptionError(f"no stage is named {min(unknown)!r}; choose from {', '.join(bands)}")
        return self._apply_bands(bands)

    def to_dict(self) -> dict[str, Any]:
        """The object that `lungserve predict --json` prints."""
        return {
            "path": self.path,
            "modality": self.modality,
            "label": self.label,
            "probabilities": self.probabilities,
            "frames": self.frames,
            "frames_left_out": self.frames_left_out,
            "is_partial": self.is_partial,
            "model": asdict(self.model),
            "warnings": list(self.warnings),
            "error": None,
            "novelty": self.novelty,
            "series": self.series,
            "most_suspicious": [score.to_dict() for score in self.most_suspicious],
            "frame_scores": [score.to_dict() for score in self.frame_scores],
        }

    def _apply_bands(self, bands: dict[str, Band]) -> Self:
        label = decide_label(self.card, self.probabilities, bands, self.members)
        label = withhold_negative_label(self.card, label) if self.is_partial else label
        warnings = build_warnings(
            self.card, label, self.form, self.frames, self.left_out_counts, self.partial_reasons
        )
        return replace(self, label=label, warnings=warnings, bands=bands)


@dataclass(frozen=True, slots=True)
class Failure:
    """What `predict_many` yields for an input that has no prediction."""

    path: str | None
    error: LungserveError
    series: str | None = None
    label: None = field(default=None, repr=False)

    @classmethod
    def from_error(cls, source: Source, error: LungserveError) -> Self:
        """Build a failure without tracebacks, whose frames would keep the image in memory."""
        cause: BaseException | None = error
        while cause:
            cause.__traceback__ = None
            cause = cause.__cause__ or cause.__context__
        return cls(get_source_path(source), error, get_series_uid(source))

    def to_dict(self) -> dict[str, Any]:
        """The object that `lungserve predict --json` prints."""
        error = {"kind": self.error.kind, "message": str(self.error)}
        return {"path": self.path, "label": None, "error": error, "series": self.series}


def withhold_negative_label(card: Card, label: str) -> str:
    """Abstain at the first stage that `label` is a negative result of."""
    if not card.stages:
        return "inconclusive"
    return next((stage.undecided for stage in card.stages if label in stage.negative), label)


def build_warnings(
    card: Card,
    label: str,
    form: Form,
    frame_count: int,
    left_out_counts: Mapping[str, int],
    partial_reasons: Sequence[str],
) -> tuple[str, ...]:
    """Return a partial volume's warning, the card's limitations, and the frames left out."""
    warnings = []
    if reasons := "; ".join(partial_reasons):
        warnings.append(f"The volume is incomplete, so disease cannot be ruled out: {reasons}.")
    warnings += [
        limit.text for limit in card.limits if label in limit.labels or form in limit.forms
    ]
    if left_out_count := sum(left_out_counts.values()):
        details = ", ".join(f"{count} {reason}" for reason, count in left_out_counts.items())
        warnings.append(
            f"{left_out_count} of {frame_count + left_out_count} "
            f"{'slices' if form == 'volume' else 'frames'} were left out: {details}."
        )
    return tuple(warnings)
