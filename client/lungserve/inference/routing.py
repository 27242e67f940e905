"""Runs the router model, to select an input's modality and to apply the input filter."""

from functools import partial
from typing import NamedTuple

from lungserve.engines.base import InferenceResult, ModelMetadata, ModelNotFoundError
from lungserve.errors import UnavailableError
from lungserve.imaging.frames import DecodedInput
from lungserve.imaging.limits import sample_indices
from lungserve.imaging.preprocessing import build_input_batch
from lungserve.inference.input_filter import can_filter, check_accepted, select_modality
from lungserve.inference.model_runner import ModelRunner
from lungserve.model_card import ROUTER, Modality

_ROUTED_FRAME_COUNT = 8


class Route(NamedTuple):
    """An input's modality. If the router selected it, also the router's input and result."""

    modality: Modality
    routed_input: DecodedInput | None = None
    result: InferenceResult | None = None


def select_route(decoded: DecodedInput, requested: Modality | None, runner: ModelRunner) -> Route:
    """Use the `requested` modality, else the file's, else the router's."""
    if modality := requested or decoded.modality:
        return Route(modality)
    try:
        result = _run_router(runner.get_metadata(ROUTER), decoded, runner)
    except ModelNotFoundError as error:
        cause = str(error).rstrip(".")
        raise UnavailableError(f"{cause}. Without a router, name the modality.") from error
    return Route(
        select_modality(result.model.card, result.outputs["probabilities"]), decoded, result
    )


def apply_input_filter(valid: DecodedInput, route: Route, runner: ModelRunner) -> None:
    """Raise `NotApplicableError` if the router rejects the frames of `valid`."""
    has_same_frames = route.routed_input and len(route.routed_input.frames) == len(valid.frames)
    result = route.result if has_same_frames else None
    if not result:
        try:
            router = runner.get_metadata(ROUTER)
        except ModelNotFoundError:
            # A repository needs no router, but a pinned version must exist.
            if ROUTER in runner.pinned_versions:
                raise
            return
        if not can_filter(router.card, route.modality):
            return
        result = _run_router(router, valid, runner)
    check_accepted(result.model.card, result.outputs["probabilities"], route.modality)


def _run_router(
    router: ModelMetadata, decoded: DecodedInput, runner: ModelRunner
) -> InferenceResult:
    indices = sample_indices(len(decoded.frames), _ROUTED_FRAME_COUNT)
    frames = [decoded.frames[index].pixels for index in indices]
    return runner.infer(router, partial(build_input_batch, frames), ["probabilities"])[1]
