"""Recipe files, and the training logic that needs no network."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve.imaging.preprocessing import build_input_tensor
from lungserve.inference.thresholds import decide_label
from lungserve.model_card import Band, Card, Preprocessing
from lungserve_export import calibration
from lungserve_training.data.dataset import Example
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.multi_phase_trainer import sample_balanced_rows
from lungserve_training.networks.composition import combine_logits
from lungserve_training.recipes import load_recipe
from lungserve_training.recipes.labels import relabel_examples, select_examples
from lungserve_training.reproduction import ReproductionResult, find_smallest_sufficient
from support.commands import run_lungserve

VARIANTS = {
    "multimodal-vgg19": ["1A", "1B", "2A", "2B", "3A", "xray", "ultrasound"],
    "xray-few-samples": ["vgg16", "vgg19", "resnet101"],
    "ct-densenet": ["densenet201", "resnet152", "vgg16", "inception_v3", "ensemble"],
    "res-covnet": [f"model-{number}" for number in range(1, 6)],
}


@pytest.mark.parametrize("paper", VARIANTS)
def test_only_the_multimodal_paper_uses_n_clahe(paper):
    contrasts = {load_recipe(paper, variant).contrast for variant in VARIANTS[paper]}
    assert contrasts == {"n-clahe-full-size" if paper == "multimodal-vgg19" else "none"}


def test_multimodal_variants_follow_table_5():
    second, third = (load_recipe("multimodal-vgg19", name) for name in ("1B", "2A"))
    assert (second.name, set(second.classes)) == ("xray", {"covid", "pneumonia"})
    assert (third.name, set(third.classes)) == ("ultrasound", {"normal", "ill"})


def test_base_and_weights_resolve_relative_to_file(tmp_path):
    (tmp_path / "first.toml").write_text('base = "ct-densenet"\nweights = "weights"')
    text = '\ufeffbase = "first.toml"\r\n[variants.resnet152]\r\nbackbone = "resnet50"\r\n'
    (tmp_path / "second.toml").write_text(text, encoding="utf-8")
    recipe = load_recipe(str(tmp_path / "second.toml"), "ensemble", epochs=3)
    assert [member.backbone for member in recipe.members][:2] == ["densenet201", "resnet50"]
    assert {(item.epochs, item.size) for item in recipe.members} == {(3, 300)}
    assert recipe.members[0].weights == str(tmp_path / "weights")


def test_recipe_labels_are_normalized(tmp_path):
    text = 'name = "xray"\nclasses = { Normal = ["NORMAL"], COVID-19 = ["Covid-19", "Flu / B"] }'
    (tmp_path / "my.toml").write_text(text)
    classes = load_recipe(str(tmp_path / "my.toml")).classes
    assert classes == {"normal": ("normal",), "covid": ("covid", "flu/b")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "xray"\nepohcs = 3', "epohcs: no such key"),
        ('base = "xray"\naugment.rotate = 3', "augment.rotate: no such key"),
        ('base = "ct-densenet"\nvariants.vgg16.hiden = 3', "hiden: no such key"),
        ('base = "xray"\ndropout = 1.5', "dropout: Input should be less than 1"),
        ('base = "xray"\nlearning_rate = 0,001', "line 2"),
        ('base = "ct-densenet"\ndefault_variant = "ensemble"\nbackbone = "vgg16"', "the same"),
        ('base = "my.toml"', "its own base"),
        ('base = "xrays"', "no recipe 'xrays'"),
        ("", "name: Field required"),
        ('name = "xray"\nvariants = 3', "must be a table"),
        ('name = "xray"\nclasses = { a = ["x"], b = ["x"] }', "share no label"),
        ('base = "multimodal-vgg19"\nvariants.1B.size = 64', "same preprocessing"),
        ('base = "multimodal-vgg19"\nvariants.xray.members = ["1B", "1A"]', "left open"),
        ('base = "multimodal-vgg19"\nvariants.xray.members = ["1A"]', "end in its classes"),
        ('base = "multimodal-vgg19"\nvariants.xray.members = ["1C"]', "no variant '1C'"),
    ],
)
def test_invalid_recipe_error_names_cause(tmp_path, text, message):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(TrainingError, match=message):
        load_recipe(str(tmp_path / "my.toml"))


def test_unknown_recipe_error_lists_built_in_recipes(tmp_path):
    assert "res-covnet" in run_lungserve("train", "covnet", "--data", tmp_path, expect=2).stderr


def test_selection_drops_unknown_subtype_and_keeps_earlier_phase_classes():
    paths = ["normal/", "covid/viral", "pneumonia/", "pneumonia/viral", "pneumonia/bacterial"]
    examples = [Example(k, k.split("/")[0], k, subtype=k.split("/")[1]) for k in paths]
    recipe = load_recipe("res-covnet", "model-1")
    selected = select_examples(recipe, examples)
    assert [e.path for e in selected] == [path for path in paths if path != "pneumonia/"]
    assert [e.label for e in relabel_examples(recipe.classes, selected)] == [
        "normal",
        "covid",
        "",
        "",
    ]
    first = relabel_examples(recipe.earlier_phases[0].classes, selected)
    assert [e.label for e in first] == ["normal", "", "viral", "bacterial"]
    with pytest.raises(TrainingError, match="subtype column"):
        select_examples(recipe, examples[:3])


@given(st.floats(-8, 8), st.floats(-8, 8))
def test_cascade_stage_score_equals_member_probability(ill, covid):
    logits = [np.array([[0, item]], np.float32) for item in (ill, covid)]
    outputs = combine_logits(load_recipe("multimodal-vgg19", "xray"), logits)
    normal, pneumonia, predicted_covid = np.asarray(outputs["probabilities"])[0]
    assert normal + pneumonia + predicted_covid == pytest.approx(1, abs=1e-5)
    assert 1 - normal == pytest.approx(1 / (1 + np.exp(-ill)), abs=1e-5)
    assert predicted_covid / (pneumonia + predicted_covid) == pytest.approx(
        1 / (1 + np.exp(-covid)), abs=1e-5
    )


@given(st.lists(st.floats(0, 1), min_size=2, max_size=5))
def test_unanimous_band_abstains_only_on_disagreement(scores):
    classes = ("non-covid", "covid")
    stages = tuple(calibration.build_stages(classes))
    card = Card(name="ct", classes=classes, preprocessing=Preprocessing(size=32), stages=stages)
    mean, *members = ({"covid": s, "non-covid": 1 - s} for s in (np.mean(scores), *scores))
    label = decide_label(card, mean, {"covid": Band(low=0.5, high=0.5, unanimous=True)}, members)
    assert (label == "inconclusive") == (min(scores) < 0.5 <= max(scores))
    assert decide_label(card, mean, {"covid": Band(low=0.5, high=0.5)}, members) in classes


def test_contrast_none_keeps_pixel_values():
    frame = np.random.default_rng(0).integers(100, 140, (64, 64), np.uint8)
    assert np.array_equal(
        build_input_tensor(frame, Preprocessing(size=64, contrast="none"))[..., 0], frame
    )


@given(st.lists(st.integers(0, 2), min_size=2, max_size=60), st.data())
def test_samples_are_balanced_and_nested(targets, data):
    targets, rows = np.array(targets), np.arange(len(targets))
    count = data.draw(st.integers(1, len(rows) - 1))
    fewer, more = (sample_balanced_rows(rows, targets, item, seed=0) for item in (count, count + 1))
    assert len(set(fewer)) == count
    assert set(fewer) < set(more)
    sampled, available = np.bincount(targets[fewer], minlength=3), np.bincount(targets, minlength=3)
    assert all(sampled[sampled < available] >= sampled.max() - 1)


def test_sufficient_size_is_selected_on_validation():
    results = [
        ReproductionResult(
            recipe="",
            backbone="",
            split="patient",
            samples=size,
            learnt_from=size,
            scored=1,
            leaked=0,
            figures={"validation_accuracy": validation, "accuracy": test},
        )
        for size, validation, test in [(50, 0.7, 0.99), (100, 0.79, 0.5), (150, 0.8, 0.9)]
    ]
    assert find_smallest_sufficient(results).samples == 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--labels", "0"], "expected OLD=NEW"),
        (["--labels", "0=covid,0=normal"], "maps 0 to two classes"),
        (["--patient-pattern", "("], "not a regular expression"),
        (["--size", "8"], "--size"),
    ],
)
def test_invalid_option_is_a_usage_error(tmp_path, options, message):
    assert message in run_lungserve("train", "xray", "--data", tmp_path, *options, expect=2).stderr
