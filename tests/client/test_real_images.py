"""The shipped models on the labelled images and on unmodified sample files."""

import csv

import cv2
import numpy as np
import pydicom
import pytest
from PIL import Image

from lungserve import NotApplicableError
from lungserve.inference.input_filter import select_modality
from lungserve.model_card import MODALITIES
from support.images import decode_single_frame, encode_ct_slice, encode_image


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def read_labelled_rows(shared):
    """Return the rows that the shipped recipes use."""
    rows = read_csv_rows(shared / "data" / "multisite.csv")
    return [row for row in rows if row["note"] != "normal-pcr+"]


@pytest.mark.parametrize("modality", ["auto", *MODALITIES])
def test_non_chest_images_are_rejected(client, shared, modality):
    rows = read_csv_rows(shared / "samples" / "index.csv")
    names = [r["path"] for r in rows if r["path"].startswith("not_chest") or "NOT" in r["note"]]
    names += ["xray/lateral_view.png", "dicom/ct_small_128.dcm", "ct/coronal.jpg"]
    assert len(names) > 50
    results = client.predict_many([shared / "samples" / name for name in names], modality=modality)
    assert [r.path for r in results if not isinstance(r.error, NotApplicableError)] == []


@pytest.mark.parametrize(
    ("patterns", "modality"),
    [
        (["xray/[01p]*", "dicom/cr_chest_jpeg_baseline.dcm", "dicom/cr_chest_mono1*"], "xray"),
        (["ct/[1a]*", "dicom/ct_chest*"], "ct"),
        (["ultrasound/*"], "ultrasound"),
    ],
)
def test_real_files_are_routed_to_their_modality(client, shared, patterns, modality):
    paths = [path for pattern in patterns for path in (shared / "samples").glob(pattern)]
    assert len(paths) >= 6
    assert [r.error or r.modality for r in client.predict_many(paths)] == [modality] * len(paths)
    for wrong in set(MODALITIES) - {modality}:
        assert {r.label for r in client.predict_many(paths, modality=wrong)} == {None}


@pytest.mark.parametrize("modality", ["xray", "ct"])
def test_accuracy_matches_model_card(client, shared, modality):
    rows = read_csv_rows(shared / "data" / "manifest.csv")
    rows = [row for row in rows if (row["modality"], row["split"]) == (modality, "test")]
    results = list(client.predict_many(shared / "data" / row["path"] for row in rows))
    figures = client.card(modality).quality["test"].figures
    answered = [(row, r) for row, r in zip(rows, results, strict=True) if r.label]
    assert len(answered) / len(rows) >= 0.97
    assert {r.modality for _, r in answered} == {modality}
    is_correct = [
        max(r.probabilities, key=r.probabilities.get) == row["label"] for row, r in answered
    ]
    assert np.mean(is_correct) == pytest.approx(figures["accuracy"], abs=0.015)


@pytest.mark.parametrize(
    ("model", "group", "metric", "minimum"),
    [
        ("xray", "test", "macro_f1", 0.82),
        ("ct", "test/ucsd_covid_ct", "covid_auc", 0.82),
        ("ultrasound", "folds", "balanced_accuracy", 0.68),
        ("router", "left_out_accepted", "covidgr", 0.97),
        ("router", "left_out_accepted", "ucsd_covid_ct", 0.97),
    ],
)
def test_shipped_cards_meet_minimum_metrics(client, model, group, metric, minimum):
    assert client.card(model).quality[group].figures[metric] >= minimum


def test_router_selects_modality_of_test_images(client, shared):
    rows = read_csv_rows(shared / "data" / "manifest.csv")
    rows = [row for row in rows if row["split"] == "test"]
    frames = [decode_single_frame(shared / "data" / row["path"]) for row in rows]
    router, probabilities = client.card("router"), client.raw_probabilities("router", frames)
    selected = [select_modality(router, row[np.newaxis]) for row in probabilities]
    assert np.mean(np.equal(selected, [row["modality"] for row in rows])) >= 0.99


@pytest.mark.parametrize("kind", ["us_fetal", "ct_abdomen_coronal", "mammogram"])
def test_held_out_kinds_of_negative_are_rejected(client, shared, kind):
    assert kind in client.card("router").quality["left_out_rejected"].figures
    rows = [row for row in read_csv_rows(shared / "data" / "negatives.csv") if row["label"] == kind]
    results = client.predict_many(shared / "data" / row["path"] for row in rows)
    assert np.mean([isinstance(r.error, NotApplicableError) for r in results]) >= 0.95


@pytest.mark.parametrize("change", [np.flipud, np.rot90, np.invert])
def test_turned_or_inverted_ct_is_rejected(client, shared, change):
    rows = [r for r in read_labelled_rows(shared) if (r["modality"], r["split"]) == ("ct", "test")]
    images = [cv2.imread(shared / "data" / r["path"], cv2.IMREAD_GRAYSCALE) for r in rows[::40]]
    assert {r.label for r in client.predict_many(map(change, images), modality="ct")} == {None}


def test_series_reports_most_suspicious_slices(client, shared, tmp_path):
    directory = shared / "data" / "ct" / "sars_cov_2_ct"
    rows = [
        r
        for r in read_csv_rows(shared / "data" / "manifest.csv")
        if r["source"] == directory.name and r["split"] == "train"
    ]
    for label, count, first in (("non-covid", 9, 0), ("covid", 3, 9)):
        paths = [row["path"] for row in rows if row["label"] == label][10 : 10 + count]
        for z, path in enumerate(paths, first):
            gray = cv2.imread(str(shared / "data" / path), cv2.IMREAD_GRAYSCALE)
            (tmp_path / f"{label}-{z}").write_bytes(encode_ct_slice(gray / 255 * 1500 - 1350, z))
    prediction = client.predict(tmp_path)
    assert (prediction.modality, prediction.frames) == ("ct", 12)
    assert {score.number for score in prediction.most_suspicious[:3]} == {9, 10, 11}
    assert prediction.most_suspicious[0].path.startswith(str(tmp_path / "covid-"))
    assert any("labelled volumes" in warning for warning in prediction.warnings)


def test_soft_tissue_window_and_half_chest_are_rejected(client, shared, xray_image):
    hounsfield = pydicom.dcmread(shared / "samples" / "dicom" / "ct_chest_slice0.dcm").pixel_array
    assert client.predict(hounsfield).modality == "ct"
    with pytest.raises(NotApplicableError, match="lung window"):
        client.predict(np.clip(hounsfield, -160, 240))
    with pytest.raises(NotApplicableError, match="whole chest"):
        client.predict(xray_image[350:], modality="xray")


def test_probabilities_are_robust_to_small_changes(client, shared):
    """Prints the figures of docs/models.md when run with -s."""
    changes = {
        "uniform border": (lambda gray: np.pad(gray, 77, constant_values=255), 0),
        "JPEG 90": (lambda gray: encode_image(gray, "JPEG", quality=90), 0.03),
        "border, then JPEG 90": (
            lambda gray: encode_image(np.pad(gray, 77), "JPEG", quality=90),
            0.05,
        ),
        "turned 5 degrees": (
            lambda gray: np.asarray(Image.fromarray(gray).rotate(5, Image.BILINEAR)),
            0.15,
        ),
    }
    paths = sorted((shared / "samples" / "xray").glob("[01]*"))
    radiographs = [np.asarray(Image.open(path).convert("L")) for path in paths]

    def predict_probabilities(sources):
        return np.array([list(r.probabilities.values()) for r in client.predict_many(sources)])

    before = predict_probabilities(radiographs)
    for name, (change, bound) in changes.items():
        differences = np.abs(predict_probabilities(map(change, radiographs)) - before).max(axis=1)
        print(f"{name}: median {np.median(differences):.3f}, largest {differences.max():.3f}")
        assert np.median(differences) <= bound + 1e-5
