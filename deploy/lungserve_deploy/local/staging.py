"""Lays out the backends and the models that the local Triton loads."""

import importlib.util
import shutil
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from lungserve.repository import triton_config
from lungserve.repository.model_repository import TUNING_FILE, ModelRepository, RepositoryError
from lungserve_deploy.local.runtime import Runtime


def stage_backends(runtime: Runtime, directory: Path) -> None:
    """Create a backend directory in which `onnxruntime` is our Python-based backend."""
    for name in ("python", "onnxruntime"):
        (directory / name).mkdir(parents=True)
    for path in (*runtime.server_directory.glob("backends/python/*.*"), runtime.stub):
        # Triton refuses a symbolic link to a library outside the directory.
        shutil.copy(path, directory / "python")
    shutil.copy(Path(__file__).with_name("backend.py"), directory / "onnxruntime" / "model.py")
    runner = importlib.util.find_spec("lungserve.engines.embedded.onnx_runner")
    assert runner
    assert runner.origin
    shutil.copy(runner.origin, directory / "onnxruntime")


def stage_models(repository: ModelRepository, directory: Path) -> None:
    """Link each model's versions into `directory`, beside a config with plain batching and tuning.

    Raises:
        RepositoryError: The repository is empty or damaged, or a config cannot be parsed.
    """
    for name, versions in repository.list_all_versions().items():
        (directory / name).mkdir(parents=True)
        for version in versions:
            repository.read_graph(name, version)
            source = repository.get_version_directory(name, version)
            (directory / name / str(version)).symlink_to(source)
        (directory / name / "config.pbtxt").write_text(_derive_config(repository, name), "utf-8")


def _derive_config(repository: ModelRepository, name: str) -> str:
    path = repository.path / name / "config.pbtxt"
    try:
        config = text_format.Parse(path.read_text("utf-8-sig"), model_config_pb2.ModelConfig())
        triton_config.remove_queue_policies(config)
        path = path.with_name(TUNING_FILE)
        triton_config.apply_tuning(config, repository.read_tuning(name))
    except (OSError, UnicodeError, text_format.ParseError) as error:
        raise RepositoryError(f"{path} cannot be read as a Triton config: {error}") from error
    return triton_config.format_config(config)
