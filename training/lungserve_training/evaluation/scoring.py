"""Predicts each case through the client, and records rejections and errors too."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Self

import numpy as np

from lungserve import (
    Card,
    Client,
    Failure,
    InputError,
    LungserveError,
    NotApplicableError,
    ServerError,
    UnauthorizedError,
    UnavailableError,
)
from lungserve.client import DEFAULT_TIMEOUT_S
from lungserve.imaging.decoding import Source, decode
from lungserve.imaging.frames import DecodedInput
from lungserve.inference.aggregation import aggregate_frames
from lungserve.model_card import Modality, Preprocessing
from lungserve.utils.types import Array
from lungserve_training.data.dataset import Example
from lungserve_training.evaluation.audit.leakage import DescribedFrame, describe_frames

# The size of the occlusion, as a fraction of the width and of the height.
OCCLUDED_FRACTION = 0.75
# Concurrent volumes on a CPU take far longer than the default timeout.
_TIMEOUT_PER_FRAME_S = 2.0
_OCCLUSION_BATCH_SIZE = 8


@dataclass(frozen=True, slots=True)
class CasePrediction:
    """One version's label and probabilities for one case, or the kind of its error."""

    label: str = ""
    probabilities: dict[str, float] = field(default_factory=dict)
    frame_numbers: frozenset[int] = frozenset()
    error: str = ""
    is_server_error: bool = False

    @classmethod
    def from_error(cls, error: LungserveError) -> Self:
        # Abort on an outage, which would also make every remaining case time out.
        if isinstance(error, UnavailableError | UnauthorizedError):
            raise error
        return cls(error=error.kind, is_server_error=isinstance(error, ServerError))


@dataclass(frozen=True, slots=True)
class CaseResult:
    examples: Sequence[Example]
    prediction: CasePrediction
    # The old version's prediction, if versions are compared.
    baseline: CasePrediction | None
    occluded: CasePrediction = field(default_factory=CasePrediction)
    excluded_frame_count: int = 0

    @property
    def example(self) -> Example:
        return self.examples[0]


@dataclass(frozen=True, slots=True)
class PinnedModel:
    """One version of a model, pinned so that a concurrent rollout cannot mix two."""

    client: Client
    modality: Modality
    version: str
    card: Card

    @classmethod
    def find(cls, client: Client, modality: Modality, version: int | None) -> Self | None:
        """Return `version`, by default the live one, or None if the engine does not serve it."""
        cards = (client if version is None else client.pinned(modality, version)).cards()
        for served, card in cards.items():
            if served.name == modality:
                return cls(client.pinned(modality, served.version), modality, served.version, card)
        return None

    def predict(
        self, examples: Sequence[Example], decoded: DecodedInput, operating_point: str
    ) -> CasePrediction:
        # Given a path, the client validates the frames before N-CLAHE, as it does in production.
        use_path = self.card.preprocessing.at_full_size and len(examples) == 1
        source: Source = examples[0].path if use_path else self._decode_again(examples, decoded)
        # `predict_many` makes bulk calls, which yield to a server's interactive traffic.
        (result,) = self.client.predict_many(
            [source],
            modality=self.modality,
            operating_point=operating_point,
            timeout_s=DEFAULT_TIMEOUT_S + _TIMEOUT_PER_FRAME_S * (len(decoded.frames) - 1),
        )
        if isinstance(result, Failure):
            return CasePrediction.from_error(result.error)
        numbers = frozenset(score.number for score in result.frame_scores)
        return CasePrediction(result.label, result.probabilities, numbers)

    def predict_occluded(
        self, examples: Sequence[Example], decoded: DecodedInput, numbers: frozenset[int]
    ) -> CasePrediction:
        """Predict the frames `numbers` with the lungs occluded, bypassing the OOD filter."""
        if not numbers:
            return CasePrediction()
        all_frames = self._decode_again(examples, decoded).frames
        frames = [_occlude_centre(frame.pixels) for frame in all_frames if frame.number in numbers]
        batches = batched(frames, _OCCLUSION_BATCH_SIZE, strict=False)
        try:
            parts = [self.client.raw_probabilities(self.modality, batch) for batch in batches]
        except ServerError as error:
            return CasePrediction.from_error(error)
        return CasePrediction(probabilities=aggregate_frames(self.card, np.concatenate(parts))[0])

    def _decode_again(self, examples: Sequence[Example], decoded: DecodedInput) -> DecodedInput:
        """Return `decoded`, unless the model applies N-CLAHE before downscaling."""
        if not self.card.preprocessing.at_full_size:
            return decoded
        return _concatenate_frames([*_decode_files(examples, self.card.preprocessing).values()])


def score_case(
    examples: Sequence[Example], new: PinnedModel, old: PinnedModel | None, operating_point: str
) -> tuple[CaseResult, list[DescribedFrame]]:
    """Decode one case once, for both versions and for the near-duplicate search."""
    try:
        parts = _decode_files(examples)
    except InputError as error:
        failure = CasePrediction.from_error(error)
        return CaseResult(examples, failure, failure if old else None), []
    decoded = _concatenate_frames(list(parts.values()))
    prediction = new.predict(examples, decoded, operating_point)
    frame_count = len(decoded.frames) + len(examples) - len(parts)
    result = CaseResult(
        examples,
        prediction,
        old.predict(examples, decoded, operating_point) if old else None,
        new.predict_occluded(examples, decoded, prediction.frame_numbers),
        frame_count - len(prediction.frame_numbers) if prediction.label else 0,
    )
    return result, [frame for part in parts.items() for frame in describe_frames(*part)]


def _occlude_centre(frame: Array) -> Array:
    top, left = (round(size * (1 - OCCLUDED_FRACTION) / 2) for size in frame.shape)
    occluded = frame.copy()
    occluded[top : frame.shape[0] - top, left : frame.shape[1] - left] = 0
    return occluded


def _decode_files(
    examples: Sequence[Example], preprocessing: Preprocessing | None = None
) -> dict[Example, DecodedInput]:
    """As in a series, a blank frame or a localizer is skipped, but a damaged file raises."""
    parts = {}
    for example in examples:
        try:
            parts[example] = decode(example.path, preprocessing)
        except NotApplicableError:
            if example is examples[-1] and not parts:
                raise
    return parts


def _concatenate_frames(parts: Sequence[DecodedInput]) -> DecodedInput:
    if len(parts) == 1:
        return parts[0]
    frames = [frame for part in parts for frame in part.frames]
    numbered = tuple(frame._replace(number=number) for number, frame in enumerate(frames))
    return DecodedInput(numbered, "clip", parts[0].modality)
