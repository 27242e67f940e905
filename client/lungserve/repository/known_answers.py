"""A model's reference outputs for generated images. Only the images' seeds are stored."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Final, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from lungserve.utils.types import Array

FILE: Final = "known_answers.json"
PARAMETER_PREFIX: Final = "answers."

# Relative to the largest known value, or to 1 if that is smaller. It just admits FP16.
TOLERANCE: Final = 0.03
# A heat map cell is not averaged, so it keeps more rounding error, and it decides nothing.
_HEATMAP_TOLERANCE_FACTOR = 2

_CANDIDATE_COUNT, _KEPT_COUNT = 45, 8
_SAMPLED_VALUES = 23
_OCTAVES = (2, 4, 8, 16, 32, 64)


class KnownAnswers(BaseModel):
    """For each output, a row for each seed of what `_sample_output` keeps."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # Names `generate_image` and `_sample_output`, which a test pins.
    revision: Literal[1] = 1
    size: int
    seeds: tuple[int, ...]
    outputs: dict[str, tuple[tuple[float, ...], ...]]

    @classmethod
    def record(cls, graph: bytes) -> Self:
        """Run the FP32 ONNX `graph` on the CPU."""
        from lungserve.engines.embedded.onnx_runner import create_session

        session = create_session(graph)
        size = session.get_inputs()[0].shape[1]
        rows = [
            session.run(None, {"image": generate_image(seed, size)[None]})
            for seed in range(_CANDIDATE_COUNT)
        ]
        outputs = {
            output.name: np.concatenate([row[index] for row in rows])
            for index, output in enumerate(session.get_outputs())
        }
        # Keep the images that the model is least sure of: a saturated softmax hides faults.
        seeds = np.argsort(outputs["probabilities"].max(axis=1), kind="stable")[:_KEPT_COUNT]
        return cls(
            size=size,
            seeds=seeds.tolist(),
            outputs={
                name: _sample_output(name, values[seeds]).astype(float).round(4).tolist()
                for name, values in sorted(outputs.items())
            },
        )

    def generate_images(self) -> Array:
        return np.stack([generate_image(seed, self.size) for seed in self.seeds])

    def compute_errors(self, outputs: Mapping[str, Array], rows: Sequence[int]) -> dict[str, float]:
        """Return each output's largest error on the images `rows`, on the scale of `TOLERANCE`."""
        errors = {}
        for name, values in outputs.items():
            known = np.array(self.outputs[name])
            error = np.abs(_sample_output(name, values) - known[list(rows)]).max()
            error /= max(1, np.abs(known).max()) * (
                _HEATMAP_TOLERANCE_FACTOR if name == "heatmap" else 1
            )
            errors[name] = float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))
        return errors


def generate_image(seed: int, size: int) -> Array:
    """Return a uint8 `[size, size, 1]` image of value noise over two dark ellipses.

    It uses only a hash and integer arithmetic, so every machine and NumPy gives the same pixels.
    """
    total = np.zeros((size, size), np.int64)
    for cells in _OCTAVES[: 2 + seed % 5]:
        digest = hashlib.shake_256(f"{seed}:{cells}".encode()).digest(1 + (cells + 1) ** 2)
        grid = np.frombuffer(digest[1:], np.uint8).reshape(cells + 1, -1).astype(np.int64)
        weight = (32 + digest[0]) * (_OCTAVES[-1] // cells + 2)
        total += weight * _interpolate_rows(_interpolate_rows(grid, size).T, size)
    y, x = np.indices((size, size)) * 256 // size
    ellipses = np.minimum((5 * (abs(x - 128) - 56) ** 2 + (y - 120) ** 2) // 32, 255)
    total = _rescale_to_255(total) + seed % 3 * ellipses
    return _rescale_to_255(total).astype(np.uint8)[..., None]


def _rescale_to_255(values: Array) -> Array:
    return np.asarray((values - values.min()) * 255 // np.ptp(values))


def _interpolate_rows(grid: Array, size: int) -> Array:
    """Interpolate to `size` rows. The values come out `size` times as large."""
    row, part = np.divmod(np.arange(size) * (len(grid) - 1), size)
    return np.asarray(grid[row] * (size - part[:, None]) + grid[row + 1] * part[:, None])


def _sample_output(name: str, values: Array) -> Array:
    if name == "probabilities":
        # Logarithms show a fault even next to 0 or 1. Around 0.5, a quarter of a logit's error
        # is the probability's.
        values = np.log(np.maximum(values, 1e-12)) / 4
    flat = values.reshape(len(values), -1)
    count = min(flat.shape[1], _SAMPLED_VALUES)
    return flat[:, np.arange(count) * flat.shape[1] // count]
