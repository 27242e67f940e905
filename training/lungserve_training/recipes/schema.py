"""The keys of a recipe, and their defaults. Field names are the file format."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from lungserve.model_card import ROUTER, WORKING_SIDE, Contrast, Modality, Preprocessing

# The value of `weights` that selects random initialization.
RANDOM_WEIGHTS = "random"

Fraction = Annotated[float, Field(ge=0, lt=1)]
# Maps each class to its labels in the dataset: `pneumonia`, or `pneumonia/viral` for one
# subtype. Images with any other label are excluded.
ClassMap = dict[str, Annotated[tuple[str, ...], Field(min_length=1)]]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Augmentation(_StrictModel):
    """The maximum magnitude of each random transform."""

    rotate_degrees: float = Field(default=10, ge=0, le=180)
    shear_degrees: float = Field(default=0, ge=0, le=45)
    shift: Fraction = 0.06
    zoom: tuple[PositiveFloat, PositiveFloat] = (0.92, 1.2)
    flip_horizontal: bool = True
    flip_vertical: bool = False
    # Vary resolution, noise, thin borders and gamma, which differ between sources.
    vary_storage: bool = True
    # Random erasing, so that the model cannot rely on burned-in text, arrows or tubes.
    blots: int = Field(default=0, ge=0, le=20)


class EndToEnd(_StrictModel):
    """Settings of the end-to-end trainer, which needs this table and `frozen = "none"`."""

    # Simulated acquisitions of each image, computed once and kept in memory.
    simulated_views: int = Field(default=7, ge=0, le=100)
    # Further views that are turned, inverted or degraded, and labelled as the reject class.
    corrupted_views: int = Field(default=0, ge=0, le=100)
    # Scales every range of the simulation and of the batch augmentation.
    strength: float = Field(default=1.0, ge=0, le=2)
    # The sampling weight of a source that has only one side of the first stage.
    one_sided_weight: float = Field(default=0.3, gt=0, le=1)
    # The weights after each of this last fraction of the epochs are averaged.
    averaged_fraction: float = Field(default=0.4, ge=0, le=1)
    # The alpha of mixup's beta distribution; 0 disables it.
    mixup_alpha: float = Field(default=0.0, ge=0)


class ErrorLimits(_StrictModel):
    """The maximum error rates of one stage, each as the mean over the held-out sites."""

    false_negative: Fraction
    false_positive: Fraction


class Phase(_StrictModel):
    """Pretraining on other classes. The next phase inherits all layers but the last."""

    classes: ClassMap = Field(min_length=2)
    epochs: PositiveInt


class AbstentionTargets(_StrictModel):
    """Targets for the `cautious` operating point, on held-out patients."""

    # The accuracy of each stage's decisions, with sources and both outcomes weighted equally.
    # If None, it is 0.9 for a stage without `error_limits`.
    accuracy: float | None = Field(default=None, gt=0.5, lt=1)
    # The maximum error rate within each source, by true class and then by predicted class.
    mistakes: dict[str, dict[str, Fraction]] = {}
    # By stage name. They fit the lower and the upper threshold separately.
    error_limits: dict[Annotated[str, Field(pattern="^(ill|covid|viral)$")], ErrorLimits] = {}
    # The end-to-end trainer's simulated acquisitions must meet the targets too.
    under_shift: bool = False


class PaperProtocol(_StrictModel):
    """A paper's evaluation protocol, for `lungserve reproduce`."""

    figure: str = ""
    # Fractions of the images, sampled regardless of patient.
    test_share: float = Field(gt=0, lt=1)
    val_share: Fraction = 0
    # On the negative class's score, as the paper has them.
    thresholds: tuple[Fraction, ...] = ()
    # Sizes of the whole dataset, including the test fraction.
    samples: tuple[PositiveInt, ...] = ()


class Recipe(_StrictModel):
    # The name of the exported model.
    name: Modality | Literal["router"]
    # The file and the variant. The loader sets them.
    title: str = ""
    variant: str = ""
    # The expected input, as rejection messages name it. If None, there is no OOD filter.
    subject: str | None = Field(default=None, min_length=1)
    # If empty, each label in the dataset is a class.
    classes: ClassMap = {}
    pooled_share: float = Field(default=1.0, gt=0, le=1)
    # Multiplies the OOD filter's cutoffs.
    novelty_margin: float = Field(default=1.0, ge=1)
    # The router accepts a frame only with this probability of its modality.
    min_confidence: Fraction = 0.9
    # Images with one of these in the dataset's `note` column are excluded from every split.
    excluded_notes: tuple[str, ...] = ()

    size: int = Field(default=224, ge=32, le=WORKING_SIDE)
    crop_to_body: bool = False
    contrast: Contrast = "n-clahe"
    augment: Augmentation = Augmentation()
    end_to_end: EndToEnd | None = None

    backbone: str = "efficientnet_b0"
    # A file, or a directory of files named after their backbones. If empty, they are downloaded.
    weights: str = ""
    frozen: Literal["all", "early", "none"] = "early"
    # With `frozen = "all"`: features are computed once, for this many augmented copies per image.
    cached_copies: int = Field(default=8, ge=1, le=1000)
    # Units of the ReLU layer before the output layer; 0 omits it.
    hidden: int = Field(default=0, ge=0)
    hidden_batch_norm: bool = False
    dropout: Fraction = 0.3
    # Of the linear probe that runs of release 0.3.0 have. Only their export reads `probe_share`.
    probe_share: float = Field(default=0.6, ge=0, le=1)
    probe_penalty: PositiveFloat = 50.0
    probe_grid: bool = False
    probe_blind_to_source: bool = False

    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: PositiveFloat = 6e-4
    weight_decay: Fraction = 0.01
    label_smoothing: Fraction = 0.05
    schedule: Literal["cosine", "constant", "plateau"] = "cosine"
    plateau_factor: float = Field(default=0.7, gt=0, lt=1)
    plateau_patience: PositiveInt = 5
    batch_size: PositiveInt = 32
    epochs: PositiveInt = 10
    # Early stopping: epochs without a lower held-out loss. With 0, the last epoch is kept.
    patience: int = Field(default=4, ge=0)
    # Sample weights. `images` is uniform, `classes` balances classes, `patients` also downweights
    # patients with many images, and `sources` also upweights a class's small sources.
    balance: Literal["sources", "patients", "classes", "images"] = "patients"
    # Train on a class-balanced subset of this many images; 0 uses all.
    samples: int = Field(default=0, ge=0)
    earlier_phases: tuple[Phase, ...] = ()
    seed: int = Field(default=0, ge=0, le=2**31)

    # Use k-fold cross-validation in place of a validation split.
    cross_validate: bool = False
    # The dataset's folds replace its splits, including `test`.
    folds_replace_split: bool = False
    # After calibrating, train again with the validation patients too.
    refit: bool = True
    # Run leave-one-site-out validation. With three or more values of `site`, calibrate on it.
    leave_sources_out: bool = False
    # Calibrate on these sites, held out together in one fit.
    held_out_sites: tuple[str, ...] = ()
    cautious: AbstentionTargets = AbstentionTargets()

    # In a file, names of its variants. They are trained separately and exported as one graph.
    members: tuple[Recipe, ...] = ()
    combine: Literal["cascade", "ensemble"] = "cascade"
    paper: PaperProtocol | None = None

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing(size=self.size, crop_to_body=self.crop_to_body, contrast=self.contrast)

    @property
    def networks(self) -> tuple[Recipe, ...]:
        """The recipe of each network to train."""
        return self.members or (self,)

    @property
    def is_end_to_end(self) -> bool:
        return self.frozen == "none" and self.end_to_end is not None

    @property
    def is_ensemble(self) -> bool:
        return bool(self.members) and self.combine == "ensemble"

    @model_validator(mode="after")
    def _validate(self) -> Self:
        for classes in (self.classes, *(phase.classes for phase in self.earlier_phases)):
            labels = [label for group in classes.values() for label in group]
            if len(classes) == 1 or len(set(labels)) < len(labels):
                raise ValueError("classes must be two or more, and share no label")
        if self.earlier_phases and not self.classes:
            raise ValueError("earlier_phases need classes for the last phase")
        if self.preprocessing.at_full_size and (self.crop_to_body or self.name == ROUTER):
            raise ValueError("n-clahe-full-size cannot be used with crop_to_body or the router")
        if self.hidden_batch_norm and not self.hidden:
            raise ValueError("hidden_batch_norm needs hidden units")
        if self.members:
            self._validate_members()
        return self

    def _validate_members(self) -> None:
        for member in self.members:
            for key in ("name", "preprocessing", "cross_validate"):
                if getattr(member, key) != getattr(self, key):
                    raise ValueError(
                        f"member {member.title} must have the same {key} as its parent"
                    )
        if self.is_ensemble:
            if len(self.members) < 2 or any(m.classes != self.classes for m in self.members):
                raise ValueError("an ensemble needs two or more members, all with its classes")
            return
        expected = {frozenset(labels) for labels in self.classes.values()}
        open_groups = {frozenset().union(*expected)}
        for member in self.members:
            parts = {frozenset(labels) for labels in member.classes.values()}
            if not parts or (parent := frozenset().union(*parts)) not in open_groups:
                raise ValueError(f"member {member.title} must split what the cascade has left open")
            open_groups = open_groups - {parent} | parts
        if open_groups != expected:
            raise ValueError("the members of a cascade must end in its classes")
