"""The interface of the `infer` step, which the Triton and embedded engines implement."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lungserve.errors import UnavailableError
from lungserve.model_card import Card
from lungserve.utils.types import Array


@dataclass(frozen=True, slots=True)
class RequestContext:
    """The deadline, priority and retry limits that all calls of one prediction share."""

    # A `time.monotonic()` value.
    deadline: float
    # Bulk calls get a smaller fraction of each admission limit than interactive calls.
    is_bulk: bool = False
    retry_timeout_s: float = math.inf
    # Applies instead to an interactive call once a round has met overload.
    overload_retry_timeout_s: float = math.inf

    @property
    def remaining_s(self) -> float:
        return self.deadline - time.monotonic()


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    """One version of one model, as an engine serves it."""

    name: str
    version: str
    card: Card

    def accepts_inputs_of(self, other: ModelMetadata) -> bool:
        """Return whether a request that was built for `other` also suits this version."""
        return (self.card.preprocessing, self.card.has_members) == (
            other.card.preprocessing,
            other.card.has_members,
        )


@dataclass(frozen=True, slots=True)
class InferenceRequest:
    """Preprocessed frames of one input, which must all be run on one version of a model."""

    # The version whose card the images were preprocessed for.
    model: ModelMetadata
    # uint8, `[frames, height, width, 1]`.
    images: Array
    output_names: Sequence[str]
    # If false, any live version that accepts the same inputs may answer.
    is_pinned: bool = False


class InferenceResult(NamedTuple):
    """The version that answered, and its outputs by name, each with one row per frame."""

    model: ModelMetadata
    outputs: dict[str, Array]


class RetryableError(UnavailableError):
    """The server is unreachable or changing, as during a restart."""


class ModelNotFoundError(UnavailableError):
    """The engine does not have the requested model, version or input shape."""


class ModelChangedError(UnavailableError):
    """The live version is now `model`, and the request must be built again for it."""

    def __init__(self, model: ModelMetadata) -> None:
        super().__init__(f"Model {model.name} changed to version {model.version} during the call.")
        self.model = model


class Engine(Protocol):
    """Runs models. All methods are thread-safe, and raise only `ServerError`."""

    def wait_until_ready(self, context: RequestContext) -> None:
        """Return once the models are loaded."""

    def get_model_metadata(
        self, name: str, version: str, context: RequestContext, *, refresh: bool = False
    ) -> ModelMetadata:
        """Describe `version`, or the live version if it is empty. `refresh` bypasses caches."""

    def infer(self, request: InferenceRequest, context: RequestContext) -> InferenceResult:
        """Run all frames of `request` on one version."""

    def close(self) -> None:
        """Release connections and models."""
