"""Staging a release: its configs, its TensorRT plans and its sources."""

import hashlib
import importlib.util
import logging
import os
import shutil
import sys

import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from lungserve.repository import known_answers
from lungserve.repository.known_answers import generate_image
from lungserve.repository.model_repository import ModelRepository, find_shipped_repository
from lungserve.repository.writer import generate_configs
from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack.state import Volumes
from lungserve_deploy.stack.store import Store
from support.commands import ROOT, run_lungserve, skip_or_fail
from support.repositories import RELEASE_0_3_REPOSITORY

VERSIONS = sorted(find_shipped_repository().glob("*/[0-9]*"))


def parse_config(path):
    return text_format.Parse(path.read_text(), model_config_pb2.ModelConfig())


def stage_release(root, repository_path, device, versions=None):
    volumes, repository = Volumes(root), ModelRepository(repository_path)
    versions = versions or repository.list_all_versions()
    return volumes.releases / Store(volumes, repository).stage_release(versions, device).name


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """Puts on PATH a `trtexec` that really builds, and an `nvidia-smi` that prints a fixed line."""
    if not importlib.util.find_spec("tensorrt_rtx_bindings"):
        skip_or_fail("TensorRT for RTX")
    for name, command in {
        "trtexec": f'"{sys.executable}" -I "{ROOT}/tests/support/trtexec.py" "$@"',
        "nvidia-smi": 'echo "${DRIVER:-580.65.06}, ${GPU:-NVIDIA L4, 8.9}"',
    }.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{command}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")


@pytest.fixture
def models(tmp_path):
    """A repository as 0.3.0 wrote it, with versions 1 and 2 of a tiny xray model."""
    return shutil.copytree(RELEASE_0_3_REPOSITORY, tmp_path / "models")


def test_generated_images_never_change():
    pixels = b"".join(generate_image(seed, 96).tobytes() for seed in range(15))
    assert hashlib.sha256(pixels).hexdigest()[:16] == "875a8a1d995f7956"


@pytest.mark.parametrize("directory", VERSIONS, ids=lambda path: path.parent.name)
def test_shipped_configs_match_the_graph_and_are_current(directory):
    model, graph = directory.parent, onnx.load(directory / "model.onnx").graph
    types = {onnx.TensorProto.UINT8: "TYPE_UINT8", onnx.TensorProto.FLOAT: "TYPE_FP32"}
    expected = {
        tensor.name: (types[kind.elem_type], [dim.dim_value for dim in kind.shape.dim])
        for tensor in (*graph.input, *graph.output)
        for kind in [tensor.type.tensor_type]
    }
    for path, text in generate_configs(model.name, {int(directory.name): directory}).items():
        config = parse_config(model / path)
        assert expected == {
            tensor.name: (model_config_pb2.DataType.Name(tensor.data_type), [0, *tensor.dims])
            for tensor in (*config.input, *config.output)
        }
        assert (model / path).read_text() == text
        assert "dynamic_batching {\n}" in text
    config = parse_config(model / "configs" / "gpu.pbtxt")
    assert config.backend == "tensorrt"
    assert config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_GPU
    assert len(config.optimization.cuda.graph_spec) == config.max_batch_size


def test_tensorrt_builds_every_shipped_model(gpu, tmp_path):
    release = stage_release(tmp_path, find_shipped_repository(), "gpu")
    for directory in VERSIONS:
        plan = release / directory.parent.name / directory.name / "model.plan"
        assert plan.stat().st_size > 10_000
        expected = parse_config(directory.parent / "configs" / "gpu.pbtxt")
        assert parse_config(plan.parents[1] / "config.pbtxt") == expected


def test_plan_is_rebuilt_only_for_another_tensorrt_or_gpu(gpu, models, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    was_built = []
    for variable, value in [("DRIVER", "580"), ("DRIVER", "615"), ("TENSORRT", "1"), ("GPU", "1")]:
        monkeypatch.setenv(variable, value)
        caplog.clear()
        stage_release(models.parent, models, "gpu", {"xray": [2]})
        was_built.append("Building xray 2" in caplog.text)
    assert was_built == [True, False, True, True]


def test_gpu_failure_does_not_fall_back_to_the_cpu(gpu, models, tmp_path):
    arguments = ["stack", "plans", "--device=gpu", "--volumes", tmp_path]
    arguments += ["--model-repository", models]
    result = run_lungserve(*arguments, env={"DRIVER": "570.86.15"}, expect=1)
    assert "driver is 570.86.15. Install 580" in result.stderr
    (tmp_path / "trtexec").write_text(
        "#!/bin/sh\necho '[TensorRT v1]'; echo '[E] no memory'; false"
    )
    assert "[E] no memory" in run_lungserve(*arguments, expect=1).stderr
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nfalse")
    assert "compose.cpu.yaml" in run_lungserve(*arguments, expect=1).stderr
    assert Volumes(tmp_path).read_live_release() is None


def test_other_directories_are_not_staged(models, tmp_path):
    for path in ("xray/077", "xray/77-old", ".git/77", "notes/x"):
        (models / path).mkdir(parents=True)
    release = stage_release(tmp_path, models, "cpu")
    assert sorted(path.name for path in release.glob("*/*/")) == ["1", "2"]


def test_tuning_replaces_defaults_but_adds_no_queue_policy(models, tmp_path, caplog):
    text = "\ufeffmax_batch_size: 2\r\ninstance_group { count: 3 }\r\n"
    text += "dynamic_batching { max_queue_delay_microseconds: 500 priority_levels: 2 }"
    (models / "xray" / "tuning.pbtxt").write_text(text)
    config = parse_config(stage_release(tmp_path, models, "cpu") / "xray" / "config.pbtxt")
    assert [warmup.batch_size for warmup in config.model_warmup] == [1, 2]
    assert [(group.count, group.kind) for group in config.instance_group] == [(3, 2)]
    assert str(config.dynamic_batching) == "max_queue_delay_microseconds: 500\n"
    assert "Ignoring priority_levels" in caplog.text
    (models / "xray" / "tuning.pbtxt").write_text("max_batch: 2")
    with pytest.raises(ServeError, match=r"tuning\.pbtxt.*max_batch"):
        stage_release(tmp_path, models, "cpu")


def test_served_version_number_cannot_get_another_checksum(models, tmp_path):
    stage_release(tmp_path, models, "cpu")
    (other,) = find_shipped_repository().glob("router/[0-9]*")
    shutil.copytree(other, models / "xray" / "2", dirs_exist_ok=True)
    with pytest.raises(ServeError, match=r"xray 2 .* another checksum"):
        stage_release(tmp_path, models, "cpu")


def test_version_without_known_answers_is_checked_against_its_graph(tmp_path):
    router = shutil.copytree(find_shipped_repository() / "router", tmp_path / "router")
    shutil.rmtree(router / "configs")
    (directory,) = router.glob("[0-9]*")
    (directory / known_answers.FILE).unlink()
    *_, text = generate_configs("router", {int(directory.name): directory}).values()
    (router / "config.pbtxt").write_text(text)
    result = run_lungserve("check", "--local", "--model-repository", tmp_path, expect=1)
    assert "known answers within" in result.stdout
    # The repository has no xray model.
    assert "FAILED example radiograph" in result.stdout
