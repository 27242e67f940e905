"""A model's Triton config, and its variants for a GPU and for a CPU in NVIDIA's image."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final, Literal

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as triton

from lungserve import model_card
from lungserve.repository import known_answers
from lungserve.repository.model_repository import CARD_FILE, TUNING_FILE

Device = Literal["gpu", "cpu"]
DEVICES: Final[tuple[Device, ...]] = ("gpu", "cpu")
# The shape of the input and of each output, without the batch axis.
Shapes = Mapping[str, list[int]]

CONFIG_VARIANTS: Final[dict[Path, Device | None]] = {
    **{Path("configs", f"{device}.pbtxt"): device for device in DEVICES},
    Path("config.pbtxt"): None,
}
MAX_BATCH_SIZE: Final = 32
# Each of these fields of `dynamic_batching` lets Triton's batcher sleep for 500 ms beside a queued
# request (core pull request 531). Admission control is in nginx, the gateway and the client.
_QUEUE_POLICY_FIELDS = (
    "priority_levels",
    "default_priority_level",
    "default_queue_policy",
    "priority_queue_policy",
)

logger = logging.getLogger(__name__)


def get_graph_shapes(graph: Any) -> Shapes:
    """Return the shapes in an ONNX `GraphProto`."""
    return {
        tensor.name: [dim.dim_value for dim in tensor.type.tensor_type.shape.dim[1:]]
        for tensor in (*graph.input, *graph.output)
    }


def build_config(
    name: str,
    shapes: Shapes,
    versions: Mapping[int, Path],
    loaded_count: int,
    device: Device | None = None,
    tuning: str = "",
) -> Any:
    """Return a `ModelConfig` that loads the newest `loaded_count` versions.

    Batching has no queue delay, so a single call never waits.

    Args:
        versions: The directory of each version.
        device: None lets Triton choose.
        tuning: Part of a config, in text form, whose values replace the defaults.
    """
    config = triton.ModelConfig(
        name=name,
        backend="tensorrt" if device == "gpu" else "onnxruntime",
        version_policy={"latest": {"num_versions": loaded_count}},
        max_batch_size=MAX_BATCH_SIZE,
        input=[{"name": "image", "data_type": triton.TYPE_UINT8, "dims": shapes["image"]}],
        output=[
            {"name": key, "data_type": triton.TYPE_FP32, "dims": dims}
            for key, dims in sorted(shapes.items())
            if key != "image"
        ],
        # On a GPU, one instance copies its batch while the other computes.
        instance_group=[{"count": 2 if device == "gpu" else 1}],
        dynamic_batching={},
    )
    apply_tuning(config, tuning)
    max_size = config.max_batch_size
    if device:
        # By default, Triton silently falls back to the CPU if it finds no GPU.
        config.instance_group[0].kind = f"KIND_{device.upper()}"
    if device == "gpu":
        config.optimization.cuda.graphs = True
        # By default, Triton captures graphs only for the smallest and the largest batch.
        for size in range(1, max_size + 1):
            config.optimization.cuda.graph_spec.add(batch_size=size)
    _add_warmup(config, {1, max_size if device == "gpu" else min(4, max_size)})
    for version, directory in versions.items():
        _add_version_parameters(config, version, directory)
    return config


def apply_tuning(config: Any, tuning: str) -> None:
    """Merge `tuning`, part of a config in text form, into `config`, except for queue policies."""
    text_format.Merge(tuning, config)
    if policies := list_queue_policies(config):
        logger.warning(
            "Ignoring %s in %s/%s: it stalls Triton's batcher. The stack's --max-in-flight "
            "limits the queue instead.",
            ", ".join(policies),
            config.name,
            TUNING_FILE,
        )
        remove_queue_policies(config)
    del config.instance_group[:-1]
    for warmup in config.model_warmup:
        warmup.batch_size = min(warmup.batch_size, config.max_batch_size)


def list_queue_policies(config: Any) -> list[str]:
    """Return the fields of `config.dynamic_batching` that stall Triton's batcher."""
    fields = config.dynamic_batching.ListFields()
    return [field.name for field, _ in fields if field.name in _QUEUE_POLICY_FIELDS]


def remove_queue_policies(config: Any) -> None:
    for name in list_queue_policies(config):
        config.dynamic_batching.ClearField(name)


def format_config(config: Any) -> str:
    return str(text_format.MessageToString(config, use_short_repeated_primitives=True))


def _add_warmup(config: Any, sizes: Iterable[int]) -> None:
    image = {"data_type": triton.TYPE_UINT8, "dims": config.input[0].dims, "random_data": True}
    for size in sorted(sizes):
        config.model_warmup.add(name=f"batch of {size}", batch_size=size, inputs={"image": image})


def _add_version_parameters(config: Any, version: int, directory: Path) -> None:
    """Serve a version's card and known answers, so that a client needs no copy of its files."""
    text = model_card.Card.model_validate_json(
        (directory / CARD_FILE).read_bytes()
    ).model_dump_json()
    config.parameters[f"{model_card.PARAMETER_PREFIX}{version}"].string_value = text
    if (file := directory / known_answers.FILE).exists():
        text = known_answers.KnownAnswers.model_validate_json(file.read_bytes()).model_dump_json()
        config.parameters[f"{known_answers.PARAMETER_PREFIX}{version}"].string_value = text
