"""The steps from a source to a `Prediction`: decode, validate, preprocess, infer, postprocess."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from lungserve.engines.base import (
    Engine,
    ModelNotFoundError,
    RequestContext,
)
from lungserve.errors import NotApplicableError, UnreadableError
from lungserve.imaging.decoding import (
    Source,
    buffer_if_pipe,
    decode,
    get_series_uid,
    get_source_name,
    get_source_path,
)
from lungserve.imaging.error_context import add_error_context
from lungserve.imaging.frames import DecodedInput, Form
from lungserve.imaging.preprocessing import build_input_batch
from lungserve.inference.input_validation import filter_valid_frames
from lungserve.inference.model_runner import ModelRunner
from lungserve.inference.postprocessing import build_prediction
from lungserve.inference.routing import Route, apply_input_filter, select_route
from lungserve.inference.thresholds import OptionError, Thresholds, parse_thresholds, select_bands
from lungserve.model_card import MODALITIES, Band, Card, Modality, Preprocessing
from lungserve.results import Prediction
from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.timing import Stopwatch
from lungserve.utils.types import Array

# However many threads call, only this many inputs are in memory at full size.
_FULL_SIZE_SLOTS = threading.Semaphore(2 * count_usable_cores() + 4)


@dataclass(frozen=True, slots=True)
class PredictionOptions:
    """The validated options of `Client.predict`."""

    modality: Modality | Literal["auto"]
    operating_point: str
    thresholds: Thresholds
    heatmap: bool

    def __post_init__(self) -> None:
        if self.modality not in ("auto", *MODALITIES):
            raise ValueError(
                f"modality must be auto, {', '.join(MODALITIES)}; not {self.modality!r}"
            )
        parse_thresholds(self.thresholds)

    @property
    def output_names(self) -> list[str]:
        return ["probabilities", "novelty", *(["heatmap"] if self.heatmap else [])]


@dataclass(frozen=True, slots=True)
class Pipeline:
    """Runs the steps on `engine`. Models that `pinned_versions` lacks use their live version."""

    engine: Engine
    pinned_versions: Mapping[str, str] = field(default_factory=dict)

    def predict(
        self,
        source: Source,
        options: PredictionOptions,
        create_context: Callable[[], RequestContext],
    ) -> Prediction:
        """Classify `source`. `create_context` is called after decoding, and starts the deadline."""
        stopwatch, readable = Stopwatch(), buffer_if_pipe(source)
        requested = None if options.modality == "auto" else options.modality

        decoded = _decode(readable, stopwatch, is_ct=requested == "ct")
        runner = ModelRunner(self.engine, self.pinned_versions, create_context(), stopwatch)
        route = select_route(decoded, requested, runner)
        if (route.modality, decoded.form) == ("ct", "clip"):
            # Only the router could tell that the stack is a volume, which is sampled more densely.
            decoded = _decode(readable, stopwatch, is_ct=True)
            runner, route = replace(runner, context=create_context()), route._replace(result=None)
        runner = runner.as_bulk() if decoded.form == "volume" else runner
        model = runner.get_metadata(route.modality)

        with _describe_rejection(source, route):
            valid = _validate(decoded, route, model.card, runner)
            preprocess = partial(_preprocess, readable, valid)
            images, result = runner.infer(model, preprocess, options.output_names)
            bands = _select_bands(result.model.card, valid.form, options, runner)
            prediction = build_prediction(valid, route.modality, images, result, bands)
        path, series = get_source_path(source), get_series_uid(source)
        return replace(prediction, path=path, series=series, timings=stopwatch.seconds)


def _decode(source: Source, stopwatch: Stopwatch, *, is_ct: bool) -> DecodedInput:
    with _FULL_SIZE_SLOTS, stopwatch.measure("read"):
        return decode(source, is_ct=is_ct)


def _validate(decoded: DecodedInput, route: Route, card: Card, runner: ModelRunner) -> DecodedInput:
    with runner.stopwatch.measure("preprocess"):
        valid = filter_valid_frames(decoded, route.modality, card.preprocessing.size)
    apply_input_filter(valid, route, runner)
    return valid


def _preprocess(source: Source, valid: DecodedInput, config: Preprocessing) -> Array:
    """Build the model's input. For N-CLAHE at full size, `source` is decoded again.

    The model is known only after routing, and keeping the full size would cost every other model.
    """
    if not config.at_full_size:
        return build_input_batch([frame.pixels for frame in valid.frames], config)
    with _FULL_SIZE_SLOTS:
        decoded = decode(source, config, is_ct=valid.form == "volume")
    enhanced = {frame.number: frame.pixels for frame in decoded.frames}
    if any(frame.number not in enhanced for frame in valid.frames):
        raise UnreadableError("changed while it was being read.")
    return build_input_batch([enhanced[frame.number] for frame in valid.frames], config)


def _select_bands(
    card: Card, form: Form, options: PredictionOptions, runner: ModelRunner
) -> dict[str, Band]:
    """Reject a misspelt stage in `options`, but ignore a stage of another modality's model."""
    stage_names = {stage.name for stage in card.stages}
    for modality in MODALITIES:
        if not stage_names.issuperset(options.thresholds):
            with suppress(ModelNotFoundError):
                stage_names |= {stage.name for stage in runner.get_metadata(modality).card.stages}
    if unknown := set(options.thresholds) - stage_names:
        raise OptionError(
            f"no stage is named {min(unknown)!r}; choose from {', '.join(sorted(stage_names))}"
        )
    return select_bands(card, options.operating_point, options.thresholds, form)


@contextmanager
def _describe_rejection(source: Source, route: Route) -> Iterator[None]:
    """Name `source` in input errors, and say in a rejection how the modality was selected."""
    with add_error_context(get_source_name(source)):
        try:
            yield
        except NotApplicableError as error:
            message = f"{error} If it is not {route.modality}, name another modality."
            if route.routed_input:
                # The router always picks a modality, even for a photo, so its choice is secondary.
                message = (
                    "does not look like an upright frontal chest X-ray, an axial chest CT or a "
                    f"lung ultrasound. Tried as {route.modality}, it {error}"
                )
            raise NotApplicableError(message) from None
