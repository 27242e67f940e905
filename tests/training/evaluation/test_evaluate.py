"""`lungserve evaluate` on both engines, with linear models whose behaviour is known.

Each class has one spot near the centre of its images, and another near the edge.
"""

import hashlib
import json
import os
import subprocess
import sys

import cv2
import grpc
import numpy as np
import pytest
from onnx import numpy_helper, parser
from playwright.sync_api import sync_playwright

from lungserve.model_card import Band, Card, DataSource, OodFilter, Preprocessing, Quality
from lungserve.repository.writer import add_version
from lungserve_cli.main import main
from lungserve_deploy.local.server import LocalTriton
from lungserve_export.calibration import build_stages
from lungserve_training.data.dataset import Example
from lungserve_training.errors import TrainingError
from lungserve_training.evaluation.selection import select_split
from lungserve_training.fitting.plan import Plan
from lungserve_training.fitting.run_directory import Outcome, RunDirectory
from lungserve_training.recipes import load_recipe
from support.commands import run_lungserve
from support.images import encode_dicom, encode_image, write_clip
from support.proxy import start_proxy

CLASSES = ("normal", "pneumonia", "covid")
CENTRE_SPOTS = {
    "normal": (0.3, 0.3),
    "pneumonia": (0.7, 0.3),
    "covid": (0.3, 0.7),
    "outlier": (0.7, 0.7),
}
EDGE_SPOTS = {"normal": (0.3, 0.06), "pneumonia": (0.5, 0.06), "covid": (0.7, 0.06)}
MARKUP_SOURCE = "<img src=x onerror=alert(1)> $x^$ 病院"
CENTRE_VERSION, SHORTCUT_VERSION, STRICT_OOD_VERSION = 3, 2, 1


def draw_spots(size, *positions):
    y, x = (np.mgrid[:size, :size] + 0.5) / size
    return sum(
        np.exp(-((x - position[0]) ** 2 + (y - position[1]) ** 2) / 0.004) for position in positions
    )


def make_image(label, seed):
    texture = cv2.GaussianBlur(np.random.default_rng(seed).normal(0, 60, (128, 128)), (0, 0), 1.2)
    spots = draw_spots(128, CENTRE_SPOTS[label], EDGE_SPOTS.get(label, (0, 0)))
    return np.clip(80 + texture + 140 * spots, 0, 255).astype(np.uint8)


def add_model(repository, version, positions, size=32, max_novelty=0.8):
    def build_spot_filters(*centres):
        columns = np.stack(
            [draw_spots(size, position).ravel() ** 4 for position in centres], axis=1
        )
        return (columns / columns.sum(axis=0) / 255).astype(np.float32)

    graph = parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        linear (uint8[N, {size}, {size}, 1] image)
            => (float[N, 3] probabilities, float[N, 1] novelty, float[N, {size}, {size}, 1] heatmap)
        {{
            heatmap = Cast<to = 1>(image)
            flat = Flatten(heatmap)
            logits = MatMul(flat, classes)
            probabilities = Softmax(logits)
            novelty = MatMul(flat, outlier_filter)
        }}""")
    weights = {
        "classes": 20 * build_spot_filters(*(positions[name] for name in CLASSES)),
        "outlier_filter": build_spot_filters(CENTRE_SPOTS["outlier"]),
    }
    graph.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    bands = {"cautious": Band(low=0.3, high=0.7), "screening": Band(low=0.5, high=0.5)}
    data = graph.SerializeToString()
    card = Card(
        sha256=hashlib.sha256(data).hexdigest(),
        name="xray",
        classes=CLASSES,
        preprocessing=Preprocessing(size=size),
        stages=tuple(stage.model_copy(update={"bands": bands}) for stage in build_stages(CLASSES)),
        gate=OodFilter(subject="a spotted image", max_novelty=max_novelty),
        training_data=(DataSource(name="old", images=9, patients=9),),
        quality={"left_out/old": Quality(method="", cases=9, figures={"covid_auc": 0.55})},
        history={"loss": (1.0, 0.5), "held_out_loss": (1.1, 0.7)},
    )
    add_version(repository, card, data, version)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    directory = tmp_path_factory.mktemp("linear")
    add_model(directory, STRICT_OOD_VERSION, CENTRE_SPOTS, size=48, max_novelty=0.45)
    add_model(directory, SHORTCUT_VERSION, EDGE_SPOTS)
    add_model(directory, CENTRE_VERSION, CENTRE_SPOTS)
    return directory


@pytest.fixture(scope="module")
def url(repository):
    with LocalTriton(repository) as server:
        yield server.url


class Dataset:
    """Twelve patients of each class, with no split, and rows that a test adds."""

    def __init__(self, directory, url):
        self.directory, self.url, self.rows = directory, url, []
        for number, label in enumerate(CLASSES * 12):
            self.add_row(
                f"secret{number}.png", encode_image(make_image(label, number), "PNG"), label
            )

    def add_row(self, path, data, label, **cells):
        if data is not None:
            (self.directory / path).write_bytes(data)
        self.rows.append({"path": path, "label": label, "patient": f"id-{path}", **cells})

    def build_arguments(self):
        columns = list({name: 0 for row in self.rows for name in row})
        lines = [columns, *([row.get(name, "") for name in columns] for row in self.rows)]
        (self.directory / "data.csv").write_text("\n".join(map(";".join, lines)))
        return [
            "evaluate",
            "xray",
            "--data",
            self.directory / "data.csv",
            "--out",
            self.directory / "out",
        ]

    def evaluate(self, *options, expect=0):
        assert main([*map(str, [*self.build_arguments(), "--url", self.url, *options])]) == expect
        return self.read_report() if expect < 2 else None

    def read_report(self):
        return json.loads((self.directory / "out" / "report.json").read_text())


@pytest.fixture
def dataset(tmp_path, url, monkeypatch):
    # `main` sets signal handlers and variables, which must not outlive the test.
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("os.environ", dict(os.environ))
    return Dataset(tmp_path, url)


def get_checks(report, level):
    return {finding["check"] for finding in report["findings"] if finding["level"] == level}


def test_every_input_form_and_error_is_counted(dataset):
    dataset.add_row(
        "a.dcm", encode_dicom(make_image("covid", 100), PatientID="77"), "COVID-19", patient=""
    )
    write_clip(dataset.directory / "a.mp4", [make_image("covid", seed) for seed in range(101, 105)])
    dataset.add_row("a.mp4", None, "covid")
    for seed, label in enumerate(("covid", "covid", "outlier"), start=110):
        dataset.add_row(
            f"{seed}.png",
            encode_image(make_image(label, seed), "PNG"),
            "covid",
            patient="9",
            clip="c",
        )
    dataset.add_row("odd.png", encode_image(make_image("outlier", 120), "PNG"), "covid")
    dataset.add_row("cut.png", b"\x89PNG\r\n\x1a\n", "covid")
    report = dataset.evaluate()
    assert (report["version"], report["split"]) == (str(CENTRE_VERSION), "all")
    assert report["pooled"]["confusion"] == {
        "normal": {"normal": 12},
        "pneumonia": {"pneumonia": 12},
        "covid": {"covid": 15, "not_applicable": 1, "unreadable": 1},
    }
    sensitivity = report["pooled"]["classes"]["covid"]["sensitivity"]
    assert sensitivity["low"] < sensitivity["value"] == round(15 / 17, 4)
    assert "excluded 1 frame" in str(report["findings"])
    assert report["trusted"], report["findings"]
    for file in (dataset.directory / "out").iterdir():
        assert "secret" not in file.read_text()


def test_self_contained_report_lists_leaks_and_shortcuts(dataset, chromium):
    for row in dataset.rows:
        row |= {"split": "test", "source": MARKUP_SOURCE if row["label"] == "covid" else "old"}
    cropped = encode_image(make_image("normal", 0)[4:, :-4], "JPEG", quality=90)
    dataset.add_row("copy.jpg", cropped, "normal", split="train")
    later = encode_image(make_image("covid", 200), "PNG")
    dataset.add_row("later.png", later, "covid", split="train", patient="ID-SECRET2.PNG")
    report = dataset.evaluate("--version", SHORTCUT_VERSION, "--details")
    assert get_checks(report, "distrust") == {
        "Patients in two splits",
        "Near-duplicates in two splits",
        "Source-only baseline, stage covid",
        "Source-only baseline, stage ill",
        "Lung occlusion, stage ill",
        "Lung occlusion, stage covid",
        "Leave-one-site-out, stage covid",
    }
    assert report["details"]["shared_patients"] == ["id-secret2.png"]
    assert [path.rpartition("/")[2] for path in report["details"]["copies"][0]] == [
        "secret0.png",
        "copy.jpg",
    ]

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        requests, address = [], (dataset.directory / "out" / "report.html").as_uri()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        assert "cannot be trusted" in page.inner_text(".verdict")
        assert f"were not in training: {MARKUP_SOURCE}" in page.inner_text("main")
        assert "Stage covid separates covid from pneumonia" in page.inner_text("main")
        titles = page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth && i.alt)")
    assert [item for item in requests if not item.startswith("data:")] == [address]
    assert titles == [
        "Confusion matrix",
        "ROC, stage ill",
        "ROC, stage covid",
        "Reliability",
        "Accuracy against coverage",
        "Threshold sweep, stage ill",
        "Threshold sweep, stage covid",
        "Training curves: loss",
    ]


def test_single_class_training_data_is_distrusted(dataset):
    dataset.rows = [row | {"label": "0", "source": "old"} for row in dataset.rows[2::3]][:10]
    report = dataset.evaluate("--labels", "0=covid")
    assert get_checks(report, "distrust") >= {"Scored on training data"}
    assert "Missing classes" in get_checks(report, "caution")
    assert set(report["pooled"]["stages"]["ill"]["screening"]) >= {"sensitivity", "fnr"}
    assert not report["pooled"]["auc"]


def test_comparison_rejects_leaked_data_and_missing_classes(dataset, capsys):
    against = ["--against", SHORTCUT_VERSION]
    assert not dataset.evaluate(*against)["against"]["worse"]

    dataset.rows = [row | {"split": "train"} for row in dataset.rows]
    report = dataset.evaluate(*against, expect=1)
    assert f"Version {SHORTCUT_VERSION}'s training data" in get_checks(report, "caution")
    verdict = report["against"]
    assert (verdict["worse"], verdict["leaks"]) == (False, ["Scored on training data"])
    assert "cannot validate" in capsys.readouterr().err
    assert "cannot validate" in (dataset.directory / "out" / "report.html").read_text()

    dataset.rows = dataset.rows[::3]
    dataset.evaluate(*against, expect=2)
    assert "No case of covid or pneumonia" in capsys.readouterr().err


def test_run_directory_uses_recipe_classes(tmp_path):
    examples = [Example(f"{label}{n}", label, f"{label}{n}") for label in CLASSES for n in range(5)]
    run = RunDirectory(tmp_path)
    run.begin(Plan.create(load_recipe("multimodal-vgg19", "1A"), examples))
    card = Card(name="xray", classes=("normal", "ill"), preprocessing=Preprocessing(size=32))
    run.finish(Outcome(card=card, temperature=(1,)))
    assert [item.label for item in select_split(tmp_path, "xray", None).scored] == [
        "normal",
        "ill",
        "ill",
    ]
    assert select_split(tmp_path, "xray", None, labels={"ILL": "sick"}).scored[-1].label == "sick"
    with pytest.raises(TrainingError, match="a run of model xray, not of ct"):
        select_split(tmp_path, "ct", None)


def test_embedded_engine_compares_versions_of_different_input_size(dataset, repository):
    versions = ["--version", STRICT_OOD_VERSION, "--against", CENTRE_VERSION]
    process = run_lungserve(
        *dataset.build_arguments(), "--model-repository", repository, *versions, expect=1
    )
    assert f"version {STRICT_OOD_VERSION} is worse than version {CENTRE_VERSION}" in process.stderr
    changes = dataset.read_report()["against"]["changes"]
    assert "unanswered" in {change["check"] for change in changes if change["worse"]}


def test_engines_give_the_same_report(dataset, repository):
    remote = dataset.evaluate()
    run_lungserve(*dataset.build_arguments(), "--model-repository", repository, expect=0)
    embedded = dataset.read_report()
    for key in ("confusion", "classes", "auc"):
        assert embedded["pooled"][key] == remote["pooled"][key]


def test_old_version_can_come_from_another_server(dataset, repository, url):
    options = [
        "--model-repository",
        repository,
        "--against",
        SHORTCUT_VERSION,
        "--against-url",
        url,
    ]
    options += ["--tolerance", 0.02, "--tolerance", "wrong=0.3"]
    run_lungserve(*dataset.build_arguments(), *options, expect=0)
    tolerances = {
        item["check"]: item["tolerance"] for item in dataset.read_report()["against"]["changes"]
    }
    assert (tolerances["accuracy"], tolerances["wrong"]) == (0.02, 0.3)


def test_local_triton_reports_version_that_it_cannot_load(dataset, repository):
    options = ["--local", "--model-repository", repository, "--against", STRICT_OOD_VERSION]
    process = run_lungserve(*dataset.build_arguments(), *options, expect=2)
    assert f"private Triton does not serve version {STRICT_OOD_VERSION}" in process.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--split", "test"], "has no test split"),
        (["--labels", "covid=tb"], "is labelled tb"),
        (["--against", CENTRE_VERSION], "compared with itself"),
        (["--against", 9], "does not serve version 9"),
        (["--against", SHORTCUT_VERSION, "--tolerance", "speed=0.1"], "No check is named speed"),
        (["--against", SHORTCUT_VERSION, "--tolerance", "5%"], "from 0 to 1, not '5%'"),
        (["--tolerance", "0.1"], "need --against"),
        (["--operating-point", "bold"], "choose from cautious"),
    ],
)
def test_invalid_request_is_usage_error(dataset, capsys, options, cause):
    dataset.evaluate(*options, expect=2)
    assert cause in capsys.readouterr().err


def test_server_timeouts_are_counted_and_fail_the_command(dataset, monkeypatch):
    def exceed_deadline(context):
        context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "too late")

    monkeypatch.setattr("lungserve_training.evaluation.scoring.DEFAULT_TIMEOUT_S", 2)
    dataset.rows = dataset.rows[:3]
    with start_proxy(dataset.url, before_infer=exceed_deadline) as proxy:
        dataset.url = proxy.url
        report = dataset.evaluate(expect=1)
    assert (report["errors"], report["complete"]) == ({"timeout": 3}, False)


def test_evaluation_imports_no_tensorflow():
    modules = "lungserve_training.evaluation.evaluator, lungserve_training.evaluation.report.writer"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tensorflow", "keras"} & set(loaded)
