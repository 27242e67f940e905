"""The model card: all that a client must know to use one version of a model."""

from typing import Annotated, Final, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, model_validator

Modality = Literal["xray", "ct", "ultrasound"]
MODALITIES: Final[tuple[Modality, ...]] = get_args(Modality)
ROUTER: Final = "router"
# The router's class for images that no classifier should label.
REJECT_CLASS: Final = "other"

# Triton has one config for all versions of a model, so each card is a parameter of it.
PARAMETER_PREFIX: Final = "card."
# Every frame is first downscaled to this longer side, for all models.
WORKING_SIDE: Final = 384
# The upper ends of the buckets in a card's `distributions`. Live metrics use the same ones.
BUCKETS: Final = tuple(step / 10 for step in range(1, 11))

# N-CLAHE after downscaling, N-CLAHE before downscaling, or neither.
Contrast = Literal["n-clahe", "n-clahe-full-size", "none"]
Probability = Annotated[float, Field(ge=0, le=1)]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class _StrictModel(_FrozenModel):
    """Part of a card that affects predictions, so unknown fields are rejected."""

    model_config = ConfigDict(extra="forbid")


class Preprocessing(_StrictModel):
    """How a frame becomes the model's input."""

    # Names the fixed steps of `imaging/preprocessing.py`, which a test pins.
    revision: Literal[1] = 1
    size: int = Field(ge=32, le=WORKING_SIDE)
    crop_to_body: bool = False
    contrast: Contrast = "n-clahe"
    # Grey levels merged at black and at white: equalising would amplify their compression noise.
    noise_levels: int = Field(default=6, ge=0, le=127)
    clahe_clip_limit: float = 2.0
    clahe_tiles: int = 8

    @property
    def at_full_size(self) -> bool:
        return self.contrast == "n-clahe-full-size"


class Band(_StrictModel):
    """Scores from `low` up to `high` abstain. Equal bounds make one threshold."""

    low: Probability
    high: Probability
    # Also abstain where the members of an ensemble disagree.
    unanimous: bool = False

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low}) must not exceed high ({self.high})")
        return self


class Stage(_StrictModel):
    """One binary decision among the classes that earlier stages left open."""

    name: str
    positive: tuple[str, ...]
    negative: tuple[str, ...]
    undecided: str
    bands: dict[str, Band] = {}
    # Replace `bands` for the pooled slices of a volume.
    volume_bands: dict[str, Band] = Field(default={}, exclude_if=lambda bands: not bands)


class OodFilter(_StrictModel):
    """Rejects a frame as out of distribution (not `subject`) above `max_novelty`."""

    subject: str
    max_novelty: float


class Limitation(_FrozenModel):
    """A known weakness. Predictions with one of its `labels` or `forms` carry it as a warning."""

    text: str
    labels: tuple[str, ...] = ()
    forms: tuple[str, ...] = ()


class DataSource(_FrozenModel):
    """One origin of training images."""

    name: str
    images: int
    patients: int
    credit: str = ""
    licence: str = ""


class Quality(_FrozenModel):
    """Metrics for one group of images, and their method."""

    method: str
    cases: int
    figures: dict[str, float]


class Curve(_FrozenModel):
    """One stage on held-out patients, at evenly spaced thresholds from 0 to 1."""

    sensitivity: tuple[Probability, ...] = Field(min_length=2)
    specificity: tuple[Probability, ...] = Field(min_length=2)

    def at(self, threshold: float) -> tuple[float, float]:
        """Sensitivity and specificity at the nearest recorded threshold."""
        step = round(threshold * (len(self.sensitivity) - 1))
        return self.sensitivity[step], self.specificity[step]


class Card(_FrozenModel):
    """Stored as `<model>/<version>/card.json`, and served in the model's config."""

    # Format 2 adds `min_confidence` and `volume_bands`, which a client must not ignore.
    format: Literal[1, 2] = 1
    name: str
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    stages: tuple[Stage, ...] = ()
    gate: OodFilter | None = None
    # Of a router with `REJECT_CLASS`: a frame with a lower probability of its modality is rejected.
    min_confidence: Probability | None = Field(default=None, exclude_if=lambda value: value is None)
    # A prediction is the mean over this fraction of the frames, the most suspicious first.
    pooled_share: float = Field(default=1.0, gt=0, le=1)
    limits: tuple[Limitation, ...] = ()
    training_data: tuple[DataSource, ...] = ()
    recipe: dict[str, str | int | float | bool] = {}
    quality: dict[str, Quality] = {}
    intended_use: str = ""
    # By stage.
    curves: dict[str, Curve] = {}
    # For `novelty` and each stage's score: the fraction of held-out cases at or under each bucket.
    distributions: dict[str, tuple[Probability, ...]] = {}
    # Such as `loss` and `held_out_loss`, with a value for each epoch.
    history: dict[str, tuple[float, ...]] = {}
    sha256: str = ""

    @property
    def has_members(self) -> bool:
        """Whether decisions need the graph's `members`: `[batch, members, classes]`."""
        return any(band.unanimous for stage in self.stages for band in stage.bands.values())

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        for stage in self.stages:
            if unknown := {*stage.positive, *stage.negative} - set(self.classes):
                raise ValueError(f"stage {stage.name} names the unknown class {min(unknown)}")
        return self
