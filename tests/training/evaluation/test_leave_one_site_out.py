from copy import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from lungserve.model_card import Band, Card, Preprocessing, Quality
from lungserve_export.calibration import build_stages
from lungserve_training.data.dataset import Example
from lungserve_training.evaluation.leave_one_site_out import list_failed_stages, validate_by_site

CLASSES = ("normal", "pneumonia", "covid")
BANDS = {"cautious": Band(low=0.3, high=0.7), "screening": Band(low=0.5, high=0.5)}
CARD = Card(
    name="xray",
    classes=CLASSES,
    preprocessing=Preprocessing(size=32),
    stages=tuple(replace(stage, bands=BANDS) for stage in build_stages(CLASSES)),
)


def make_examples(source, *labels):
    names = [(label, f"{source}-{label}-{index}") for label in labels for index in range(25)]
    return [Example(name, label, name, source) for label, name in names]


def validate(examples, swapped_source=None):
    """Validate a classifier of one-hot features. `swapped_source` swaps two of the features."""
    targets = np.array([CLASSES.index(example.label) for example in examples])
    features = np.eye(3)[targets]
    is_swapped = np.array([example.source == swapped_source for example in examples])
    features[is_swapped] = features[is_swapped][:, [0, 2, 1]]
    training_sets = []

    def fit_and_predict(_name, train, rows):
        training_sets.append([examples[row] for row in np.flatnonzero(train)])
        classifier = LogisticRegression().fit(features[train], targets[train])
        return {"probabilities": classifier.predict_proba(features[rows])}

    return validate_by_site(CARD, examples, fit_and_predict), training_sets


def test_held_out_site_excludes_its_patients_from_other_sites():
    east, west = make_examples("east", *CLASSES), make_examples("west", *CLASSES)
    card, training_sets = validate([*east, *west, Example("2", "normal", east[0].patient, "west")])
    assert training_sets == [east[1:], west]
    assert card.quality["left_out/east"].figures["accuracy"] == 1
    assert not card.limits


def test_site_specific_feature_fails_its_stage_only():
    examples = make_examples("east", *CLASSES) + make_examples("west", *CLASSES)
    card, _ = validate(examples, swapped_source="west")
    (limitation,) = card.limits
    assert "covid from pneumonia was unreliable" in limitation.text
    assert [card.quality[f"left_out/{site}"].figures["covid_auc"] for site in ("east", "west")] == [
        0,
        0,
    ]


def test_single_source_class_adds_limitation():
    card, _ = validate(make_examples("east", *CLASSES) + make_examples("west", *CLASSES[:2]))
    assert set(card.quality) == {"left_out/west"}
    (limitation,) = card.limits
    assert limitation.text.startswith("The covid training images came from one source")
    assert set(limitation.labels) == {"covid", "pneumonia"}


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"ill_auc": 0.9, "covid_auc": 0.8}, set()),
        ({"ill_auc": 0.9, "covid_sensitivity": 0.3}, {"covid", "pneumonia"}),
        ({"ill_auc": 0.55}, {"normal", "covid", "pneumonia", "abnormal"}),
    ],
)
def test_failed_stage_warns_on_every_dependent_label(metrics, expected):
    limitations = list(list_failed_stages(CARD, [Quality(method="", cases=60, figures=metrics)]))
    assert {label for limitation in limitations for label in limitation.labels} == expected
