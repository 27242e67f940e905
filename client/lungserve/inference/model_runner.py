"""Runs models for one call of the client."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from lungserve.engines.base import (
    Engine,
    InferenceRequest,
    InferenceResult,
    ModelChangedError,
    ModelMetadata,
    RequestContext,
)
from lungserve.errors import UnavailableError
from lungserve.model_card import Preprocessing
from lungserve.utils.timing import Stopwatch
from lungserve.utils.types import Array


@dataclass(frozen=True, slots=True)
class ModelRunner:
    """An engine, bound to the pinned versions, the deadline and the stopwatch of one call."""

    engine: Engine
    pinned_versions: Mapping[str, str]
    context: RequestContext
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def as_bulk(self) -> Self:
        return replace(self, context=replace(self.context, is_bulk=True))

    def get_metadata(self, name: str, *, refresh: bool = False) -> ModelMetadata:
        version = self.pinned_versions.get(name, "")
        return self.engine.get_model_metadata(name, version, self.context, refresh=refresh)

    def infer(
        self,
        model: ModelMetadata,
        preprocess: Callable[[Preprocessing], Array],
        output_names: Sequence[str],
    ) -> tuple[Array, InferenceResult]:
        """Run `model` on what `preprocess` returns for its card. Return the input and the result.

        `preprocess` is called again only if a rollout changes the model's input during the call.
        """
        while True:
            with self.stopwatch.measure("preprocess"):
                images = preprocess(model.card.preprocessing)
            names = [*output_names, *(["members"] if model.card.has_members else [])]
            request = InferenceRequest(model, images, names, model.name in self.pinned_versions)
            try:
                with self.stopwatch.measure("infer"):
                    result = self.engine.infer(request, self.context)
            except ModelChangedError as error:
                if self.context.remaining_s <= 0:
                    raise
                model = error.model
                continue
            if not all(np.isfinite(values).all() for values in result.outputs.values()):
                raise UnavailableError(f"Model {model.name} returned values that are not finite.")
            return images, result
