"""Builds a `Prediction` from a model's outputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lungserve.engines.base import InferenceResult
from lungserve.imaging.frames import DecodedInput
from lungserve.imaging.preprocessing import compute_crop_box
from lungserve.inference.aggregation import aggregate_frames, aggregate_members
from lungserve.inference.input_validation import filter_in_distribution_frames
from lungserve.inference.thresholds import decide_label
from lungserve.model_card import Band, Modality
from lungserve.results import (
    Box,
    FrameScore,
    ModelVersion,
    Prediction,
    build_warnings,
    withhold_negative_label,
)
from lungserve.utils.types import Array

_MOST_SUSPICIOUS_COUNT = 5


def build_prediction(
    decoded: DecodedInput,
    modality: Modality,
    images: Array,
    result: InferenceResult,
    bands: Mapping[str, Band],
) -> Prediction:
    """Pool the in-distribution frames and apply `bands`.

    `images` are the model's inputs, one for each frame of `decoded`.

    Raises:
        NotApplicableError: Half of the frames or more are out of distribution.
    """
    model, outputs = result
    card, novelty = model.card, outputs["novelty"].ravel()
    valid, accepted = filter_in_distribution_frames(decoded, card, novelty)
    probabilities, ranking = aggregate_frames(card, outputs["probabilities"][accepted])
    members = aggregate_members(card, outputs["members"][accepted]) if card.has_members else []
    label = decide_label(card, probabilities, bands, members)
    label = withhold_negative_label(card, label) if valid.partial_reasons else label

    def build_frame_score(index: int) -> FrameScore:
        frame, values = decoded.frames[index], outputs["probabilities"][index].tolist()
        score = FrameScore(frame.number, frame.path, dict(zip(card.classes, values, strict=True)))
        if "heatmap" not in outputs:
            return score
        return replace(
            score,
            image=images[index, ..., 0],
            heatmap=outputs["heatmap"][index],
            original=frame.pixels,
            box=Box(*compute_crop_box(frame.pixels, card.preprocessing)),
        )

    scores = tuple(map(build_frame_score, accepted))
    top_indices = ranking[:_MOST_SUSPICIOUS_COUNT] if decoded.form != "still" else []
    return Prediction(
        path=None,
        modality=modality,
        label=label,
        probabilities=probabilities,
        model=ModelVersion(model.name, model.version),
        warnings=build_warnings(
            card, label, valid.form, len(accepted), valid.left_out_counts, valid.partial_reasons
        ),
        partial_reasons=valid.partial_reasons,
        form=decoded.form,
        left_out_counts=dict(valid.left_out_counts),
        card=card,
        bands=dict(bands),
        members=tuple(members),
        novelty=float(np.median(novelty)),
        frame_scores=scores,
        most_suspicious=tuple(scores[index] for index in top_indices),
    )
