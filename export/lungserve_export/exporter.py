"""Exports a finished run as a new version in a model repository."""

import hashlib
from collections.abc import Callable, Sequence
from copy import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from lungserve.imaging.limits import sample_indices
from lungserve.imaging.preprocessing import build_input_batch
from lungserve.inference.input_validation import get_rejection_reason
from lungserve.model_card import Card, Quality
from lungserve.repository.writer import add_version
from lungserve.utils.types import Array
from lungserve_export.fp16 import store_kernels_as_fp16
from lungserve_export.importers.run import build_inference_function
from lungserve_export.onnx_conversion import GraphRunner, convert_to_onnx
from lungserve_training.data.dataset import Example
from lungserve_training.data.frames import load_frames, reload_frames_if_needed
from lungserve_training.errors import TrainingError
from lungserve_training.evaluation.card_metrics import compute_card_metrics
from lungserve_training.evaluation.router_metrics import compute_router_metrics
from lungserve_training.fitting.run_directory import RunDirectory
from lungserve_training.recipes.labels import relabel_examples

_PARITY_IMAGE_COUNT = 32
# Relative to each output's largest value. Rounding the kernels to FP16 uses less than half of it.
_PARITY_TOLERANCE = 0.02


def export_run(
    run: RunDirectory, repository: Path, version: int | None = None
) -> tuple[Path, Card]:
    """Convert `run` to ONNX, verify it against Keras, score the test split, and add a version.

    Returns:
        The new version's directory, and its card.

    Raises:
        TrainingError: The run is unfinished, an image is unreadable, or the conversion is wrong.
        RepositoryError: `version` exists.
    """
    plan, outcome = run.load()
    card = outcome.card
    function = build_inference_function(run, plan.recipe, outcome.temperature)
    graph = convert_to_onnx(function, card.preprocessing.size)
    store_kernels_as_fp16(graph)
    onnx.checker.check_model(graph)
    runner = GraphRunner(graph)

    sample = [plan.examples[row] for row in sample_indices(len(plan.examples), _PARITY_IMAGE_COUNT)]
    images = _build_inputs(card, sample, load_frames(sample))
    quality = card.quality | {"export": _verify_parity(function, runner, images)}
    labelled = relabel_examples(plan.recipe.classes, plan.examples)
    if test := [example for example in labelled if example.split == "test" and example.label]:
        quality |= _score_test_split(card, runner, test)

    content = graph.SerializeToString()
    card = replace(card, quality=quality, sha256=hashlib.sha256(content).hexdigest())
    return add_version(repository, card, content, version), card


def _build_inputs(card: Card, examples: Sequence[Example], frames: Sequence[Array]) -> Array:
    config = card.preprocessing
    return build_input_batch(reload_frames_if_needed(config, examples, frames), config)


def _verify_parity(
    function: Callable[[Any], dict[str, Any]], runner: GraphRunner, images: Array
) -> Quality:
    actual = runner(images)
    differences = {}
    for name, tensor in function(images).items():
        expected = np.asarray(tensor)
        difference = float(np.abs(actual[name] - expected).max() / np.abs(expected).max())
        # Negated so that NaN fails too.
        if not difference <= _PARITY_TOLERANCE:
            raise TrainingError(
                f"ONNX and Keras disagree on {name} by {difference:.1%}, over the limit of "
                f"{_PARITY_TOLERANCE:.0%}. Nothing was written."
            )
        differences[name] = round(difference, 5)
    method = "largest difference between ONNX and Keras, as a fraction of the largest value"
    return Quality(method=method, cases=len(images), figures=differences)


def _score_test_split(
    card: Card, runner: GraphRunner, test: Sequence[Example]
) -> dict[str, Quality]:
    frames = load_frames(test)
    outputs = runner(_build_inputs(card, test, frames))
    method = "the exported graph on unseen patients, including images that the OOD filter rejects"
    quality = compute_card_metrics(card, test, outputs, "test", method)
    if card.min_confidence is not None:
        return compute_router_metrics(
            card, test, outputs["probabilities"], "test", "the exported graph on unseen patients"
        )
    if card.gate:
        is_accepted = outputs["novelty"].ravel() <= card.gate.max_novelty
        is_accepted &= [not get_rejection_reason(frame, card.name) for frame in frames]
        quality["test"].figures["gate_kept"] = round(float(is_accepted.mean()), 4)
    return quality
