"""Builds TensorRT plans. A plan runs only on the TensorRT version and GPU model that built it."""

import hashlib
import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import onnx

from lungserve.utils.atomic_io import create_staging_directory, sync_paths
from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack import fp16

# Where NVIDIA's images install trtexec, which is not always on their PATH.
_TENSORRT_BIN = "/usr/src/tensorrt/bin"
# The image's entry point is replaced, so CUDA's forward compatibility libraries are not loaded.
_MIN_DRIVER_VERSION = 580
# Novelty is a difference of large sums, which TF32 would round.
_OPTIONS = ("--stronglyTyped", "--noTF32", "--skipInference")

logger = logging.getLogger(__name__)


def find_gpus() -> list[str]:
    """Return the name and the compute capability of each visible GPU."""
    command = ["nvidia-smi", "--query-gpu=driver_version,name,compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise ServeError(
            "No GPU can be reached from here. Install NVIDIA's Container Toolkit or, on a node "
            "with no GPU, use compose.cpu.yaml."
        ) from error
    gpus = [line.partition(", ")[2] for line in output.splitlines()]
    if len(set(gpus)) != 1:
        raise ServeError(f"Plans need GPUs of one kind, but these are visible: {'; '.join(gpus)}.")
    driver_version = output.partition(",")[0]
    if int(driver_version.partition(".")[0]) < _MIN_DRIVER_VERSION:
        raise ServeError(
            f"The node's NVIDIA driver is {driver_version}. Install {_MIN_DRIVER_VERSION} or later."
        )
    return gpus


class PlanBuilder:
    """Runs `trtexec`, and caches the plans in `cache_directory`."""

    def __init__(self, cache_directory: Path) -> None:
        self._cache_directory, self._gpu = cache_directory, find_gpus()[0]
        search_path = os.pathsep.join([*os.get_exec_path(), _TENSORRT_BIN])
        if not (trtexec := shutil.which("trtexec", path=search_path)):
            raise ServeError(f"trtexec is not on PATH or in {_TENSORRT_BIN}. Use a -py3 image.")
        self._trtexec = trtexec
        banner = self._run_trtexec(["--help"]).stdout
        if not (version := re.search(r"TensorRT v[\d.]+(\] \[b\d+)?", banner)):
            raise ServeError(f"{trtexec} does not print its version:\n{banner[:500]}")
        self._tensorrt = version[0].replace("] [", " ")

    def build(self, graph_path: Path, image_shape: Sequence[int], max_batch_size: int) -> Path:
        """Return the path of the plan for the FP32 graph at `<model>/<version>/model.onnx`."""
        sizes = {"min": 1, "opt": (max_batch_size + 1) // 2, "max": max_batch_size}
        shape = "x".join(map(str, image_shape))
        options = [*_OPTIONS, *(f"--{end}Shapes=image:{n}x{shape}" for end, n in sizes.items())]
        # The conversion takes seconds, so the key has its inputs instead of its result.
        inputs = graph_path.read_bytes() + Path(fp16.__file__).read_bytes()
        key = hashlib.sha256(inputs + repr((self._tensorrt, self._gpu, options)).encode())
        plan = self._cache_directory / f"{key.hexdigest()}.plan"
        if plan.exists():
            return plan
        label = " ".join(graph_path.parts[-3:-1])
        logger.info("Building %s with %s for %s.", label, self._tensorrt, self._gpu)
        with create_staging_directory(self._cache_directory) as staged:
            source, target = staged / "fp16.onnx", staged / "model.plan"
            onnx.save(fp16.convert_to_fp16(onnx.load(graph_path)), source)
            result = self._run_trtexec([f"--onnx={source}", f"--saveEngine={target}", *options])
            if result.returncode or not target.exists():
                lines = result.stdout.splitlines()
                errors = [line for line in lines if "[E]" in line] or lines
                raise ServeError("\n  ".join(["TensorRT could not build it.", *errors[-8:]]))
            sync_paths(target)
            target.rename(plan)
        return plan

    def _run_trtexec(self, options: Sequence[str]) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self._trtexec, *options],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
