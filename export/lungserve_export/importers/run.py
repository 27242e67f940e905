"""Loads a finished training run as one function from uint8 images to the graph's outputs."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from lungserve_export.inference_graph import build_top_function
from lungserve_export.ood_detector import OodDetector, compute_descriptors
from lungserve_training.fitting.feature_cache import TRUNK_KEYS
from lungserve_training.fitting.run_directory import (
    OOD_DETECTOR_FILE,
    PROBE_FILE,
    TOP_FILE,
    TRUNK_FILE,
    RunDirectory,
    load_arrays,
)
from lungserve_training.networks.composition import combine_activation_maps, combine_logits
from lungserve_training.recipes import Recipe


def build_inference_function(
    run: RunDirectory, recipe: Recipe, temperatures: Sequence[float]
) -> Callable[[Any], dict[str, Any]]:
    trunks, tops = {}, []
    directories = run.get_network_directories(recipe)
    for network, member, temperature in zip(
        recipe.networks, directories, temperatures, strict=True
    ):
        # Networks with the same frozen trunk, such as a cascade's stages, share one forward pass.
        key = network.model_dump_json(include=None if network.is_end_to_end else set(TRUNK_KEYS))
        if key not in trunks:
            trunks[key] = keras.models.load_model(member.path / TRUNK_FILE)
        # Only runs of release 0.3.0 have a linear probe.
        probe = load_arrays(path) if (path := member.path / PROBE_FILE).exists() else []
        probe_weight = network.probe_share if probe else 0
        top = keras.models.load_model(member.path / TOP_FILE)
        tops.append((key, build_top_function(top, probe, probe_weight, temperature)))
    detector = OodDetector.load(run.path / OOD_DETECTOR_FILE)

    def infer(image: Any) -> dict[str, Any]:
        features = {key: trunk(image, training=False) for key, trunk in trunks.items()}
        logits, maps = zip(*(run_top(features[key]) for key, run_top in tops), strict=True)
        return combine_logits(recipe, logits) | {
            "novelty": detector(compute_descriptors(image, features[tops[0][0]])),
            "heatmap": combine_activation_maps(recipe, maps),
        }

    return infer
