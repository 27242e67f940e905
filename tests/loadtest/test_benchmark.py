"""`lungserve benchmark` against real Triton. No assertion depends on the machine's speed."""

import json
import re

import cv2
import pytest

from lungserve.repository.model_repository import ModelRepository
from lungserve_benchmarks import formats
from lungserve_benchmarks.peers.handler import Handler, PeerConfig
from lungserve_benchmarks.peers.launcher import install_peers
from lungserve_loadtest.errors import MeasurementError
from lungserve_loadtest.workload.examples import make_radiographs
from lungserve_loadtest.workload.targets import parse_prediction
from support.commands import run_lungserve
from support.images import assert_same_frame

ONE_SHORT_ROUND = ("--rounds", 1, "--seconds", 0.1)


def test_paper_scenario_reports_ratios_to_the_baseline(triton, xray_image, tmp_path):
    cv2.imwrite(str(tmp_path / "chest.png"), xray_image)
    process = run_lungserve(
        "benchmark", tmp_path, *ONE_SHORT_ROUND, "--url", triton.url, "--plots", tmp_path, expect=0
    )
    summary, _, *lines = process.stdout.splitlines()
    assert summary.startswith("1 of 1 inputs")
    names, rates, ratios = zip(*(re.split(r"\s{2,}", line) for line in lines[:4]), strict=True)
    assert [name.split(":")[0] for name in names] == ["paper", *["lungserve"] * 3]
    expected = [float(rate) / float(rates[0]) for rate in rates]
    assert list(map(float, ratios)) == pytest.approx(expected, rel=0.1)
    assert {path.name for path in tmp_path.glob("*.svg")} == {"paper.svg", "decode.svg"}


def test_gpu_scenarios_import_no_heavy_library(tmp_path):
    for name in ("keras", "tensorflow", "locust", "gradio", "matplotlib"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    run_lungserve(
        *("benchmark", "--rows", "tensors,single", *ONE_SHORT_ROUND),
        *("--batch-sizes", 2, "--processes", 2, "--json", tmp_path / "out.json"),
        expect=0,
        env={"PYTHONPATH": str(tmp_path)},
    )
    tensors, single = json.loads((tmp_path / "out.json").read_text())["comparisons"]
    bare, batches, _ = (row["value"] for row in tensors["sides"])
    assert tensors["claims"][0]["value"] == pytest.approx(batches / bare)
    assert len(single["claims"]) == 2


def test_peer_handler_matches_lungserve(client):
    repository, (data,) = ModelRepository(), make_radiographs(1)
    expected = parse_prediction(client.predict(data).to_dict())
    config = PeerConfig(variant="ours", repository=repository.path, version=expected.version)
    handler = Handler(config)
    (prediction,) = handler.infer([handler.preprocess(data)])
    assert parse_prediction(prediction).matches(expected)


def test_peers_are_not_installed_over_other_files(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(MeasurementError, match="contains other files"):
        install_peers(tmp_path)


def test_generated_formats_contain_the_same_radiograph(tmp_path):
    paths = formats.write_images(tmp_path)
    # The client decodes a JPEG file at reduced size, which is not under test here.
    jpeg = cv2.imread(str(paths.pop("JPEG")), cv2.IMREAD_GRAYSCALE)
    for source in (jpeg, *paths.values()):
        assert_same_frame(source, paths["PNG"], within=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "paper,gpu"], "expected some of"),
        (["--rows", "peers"], "requires --peers"),
        (["--rows", "tensors", "--url", "localhost:1"], "requires a private Triton"),
    ],
)
def test_invalid_options_exit_with_2(arguments, message):
    assert message in run_lungserve("benchmark", *arguments, expect=2).stderr
