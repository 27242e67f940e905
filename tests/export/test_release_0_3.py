"""A recipe, and the finished run that release 0.3.0 trained from it, still open and export.

`release_0_3/known_answers.json` holds the outputs of the graph that 0.3.0 exported from the run.
"""

import json
import shutil
from pathlib import Path

import onnx
import pytest

from lungserve.repository.known_answers import KnownAnswers
from lungserve_export.exporter import export_run
from lungserve_export.onnx_conversion import GraphRunner
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.plan import RUN_FORMAT
from lungserve_training.fitting.run_directory import RunDirectory
from lungserve_training.recipes import load_recipe

RELEASE = Path(__file__).with_name("release_0_3")


@pytest.fixture
def run(tiny_data, tmp_path):
    directory = shutil.copytree(RELEASE / "run", tmp_path / "run")
    plan_path = directory / "plan.json"
    plan_path.write_text(plan_path.read_text().replace("DATA/", f"{tiny_data}/"))
    return RunDirectory(directory)


def test_recipe_loads_with_same_settings(run):
    assert load_recipe(str(RELEASE / "recipe.toml")) == run.load()[0].recipe


def test_finished_run_exports_same_outputs(run, tmp_path):
    directory, card = export_run(run, tmp_path / "models")
    assert card.stages == run.load()[1].card.stages
    assert card.quality["test"].cases == 6
    expected = KnownAnswers.model_validate_json((RELEASE / "known_answers.json").read_bytes())
    outputs = GraphRunner(onnx.load(directory / "model.onnx"))(expected.generate_images())
    errors = expected.compute_errors(outputs, range(len(expected.seeds)))
    assert set(errors) == {"probabilities", "novelty", "heatmap"}
    assert max(errors.values()) < 1e-3


def test_scalar_temperature_of_release_0_1_loads(run):
    path = run.path / "outcome.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"temperature": 1.5}))
    assert run.load()[1].temperature == (1.5,)


def test_run_of_earlier_format_does_not_resume(run):
    plan, _ = run.load()
    with pytest.raises(TrainingError, match="earlier release"):
        run.begin(plan.model_copy(update={"format": RUN_FORMAT}))


@pytest.mark.parametrize("name", ["plan.json", "outcome.json"])
def test_damaged_run_error_names_file(run, name):
    (run.path / name).write_text("{}")
    with pytest.raises(TrainingError, match=f"{name} is invalid: .*required"):
        run.load()
