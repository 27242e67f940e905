"""The report and the capture, as pydicom, dcmtk and dciodvfy read them."""

import io
import shutil
import subprocess
from dataclasses import replace

import cv2
import pydicom
import pytest
from pydicom import uid
from pydicom.data import get_charset_files
from pydicom.dataelem import DataElement

from lungserve import Series, find_inputs
from lungserve_gateway.outputs.dicom_result import DicomResult
from lungserve_gateway.outputs.dicom_source import DicomSource, NoStudyError
from lungserve_gateway.outputs.dicom_writer import OBJECT_KINDS, encode_result
from support.commands import parse_json_lines, run_lungserve
from support.hospital import (
    find_program,
    get_evidence_uids,
    get_uids,
    make_ct_series,
    make_radiograph,
    read_content_items,
    save_datasets,
)
from support.images import encode_image

CHARSETS = [
    *("Arab", "Fren", "Germ", "Greek", "Hbrw", "Russ"),
    *("H31", "H32", "I2", "X1", "X2", "JapMulti", "KoreanMulti"),
]


@pytest.fixture(scope="module")
def prediction(client, xray_image):
    return client.predict(xray_image, modality="xray", heatmap=True)


def build_objects(prediction, path, **options):
    result = DicomResult(DicomSource.read(path), prediction, "cautious", **options)
    return [pydicom.dcmread(io.BytesIO(encode_result(result, kind).data)) for kind in OBJECT_KINDS]


def assert_valid(path):
    process = subprocess.run(
        [find_program("dciodvfy"), path], capture_output=True, errors="replace"
    )
    assert process.returncode == 0
    assert "Error" not in process.stderr, process.stderr


def test_predict_writes_both_objects_into_the_study(xray_image, shared, tmp_path):
    image, slices = make_radiograph(xray_image, AccessionNumber="A1"), make_ct_series(shared, 3)
    save_datasets(tmp_path / "xray", image)
    save_datasets(tmp_path / "ct", *slices)
    shutil.make_archive(tmp_path / "ct", "zip", tmp_path / "ct")
    (tmp_path / "plain.png").write_bytes(encode_image(xray_image, "PNG"))
    inputs = [tmp_path / name for name in ("xray", "ct.zip", "plain.png")]
    output_directory = tmp_path / "out"
    process = run_lungserve("predict", *inputs, "--json", "--dicom-out", output_directory, expect=1)
    *lines, plain = parse_json_lines(process)
    assert plain["label"]
    assert plain["dicom"] == []
    assert "It is not DICOM" in process.stderr
    assert sorted(map(str, output_directory.iterdir())) == sorted(
        p for line in lines for p in line["dicom"]
    )

    for line, sources in zip(lines, ([image], slices), strict=True):
        report, capture = map(pydicom.dcmread, line["dicom"])
        for path, result in zip(line["dicom"], (report, capture), strict=True):
            assert_valid(path)
            assert result.StudyInstanceUID == sources[0].StudyInstanceUID
            assert result.PatientID == sources[0].PatientID
            assert result.ContentQualification == "RESEARCH"
        assert len({item.SeriesInstanceUID for item in (report, capture, sources[0])}) == 3
        assert (report.VerificationFlag, report.PreliminaryFlag) == ("UNVERIFIED", "PRELIMINARY")
        assert report.CompletionFlag == ("PARTIAL" if sources is slices else "COMPLETE")
        assert get_evidence_uids(report) == get_uids(sources)
        items = read_content_items(report)
        for name, value in line["probabilities"].items():
            assert items[f"Probability of {name}"] == [pytest.approx(value, abs=1e-6)]
        assert items["Finding"][0].lower().startswith(line["label"])
        assert items["Algorithm Version"] == [line["model"]["version"]]
        assert items.get("Comment", []) == line["warnings"]
        assert capture.SourceImageSequence[0].ReferencedSOPInstanceUID in get_uids(sources)
        assert capture.pixel_array[:500].std() > 20
        dump = subprocess.run(
            [find_program("dsrdump"), "+Pl", line["dicom"][0]], capture_output=True
        )
        assert (dump.returncode, dump.stderr) == (0, b"")
        assert b"For research only" in dump.stdout


@pytest.mark.parametrize("name", CHARSETS)
def test_names_survive_in_any_character_set(name, prediction, xray_image, tmp_path):
    (sample,) = get_charset_files(f"chr{name}.dcm")
    raw, original = pydicom.dcmread(sample).get_item("PatientName").value, pydicom.dcmread(sample)
    image = make_radiograph(xray_image, SpecificCharacterSet=original.SpecificCharacterSet)
    image.add(DataElement("PatientName", "PN", raw))
    for result in build_objects(prediction, *save_datasets(tmp_path, image)):
        assert result.get_item("PatientName").value == raw
        assert result.PatientName == original.PatientName


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("declared", [{}, {"SpecificCharacterSet": "ISO_IR 192"}])
def test_name_in_misdeclared_character_set_keeps_its_bytes(
    declared, prediction, xray_image, tmp_path
):
    image = make_radiograph(xray_image, **declared)
    image.add(DataElement("PatientName", "PN", "Müller^Jörg ".encode("latin-1")))
    for result in build_objects(prediction, *save_datasets(tmp_path, image)):
        assert result.get_item("PatientName").value == "Müller^Jörg ".encode("latin-1")


def test_minimal_source_and_unknown_class_give_valid_objects(prediction, xray_image, tmp_path):
    image = make_radiograph(xray_image, SOPClassUID="1.2.840.10008.5.1.4.1.1.6")
    del image.PatientName, image.PatientID
    label = "tuberculose évolutive cavitaire"
    foreign = replace(
        prediction,
        label=label,
        probabilities={label: 1.0},
        warnings=("Bé \\ ≥ 5",),
        partial_reasons=("gaps",),
    )
    objects = build_objects(
        foreign,
        *save_datasets(tmp_path, image),
        predecessor_uids=(uid.generate_uid(),),
    )
    for path in save_datasets(tmp_path, *objects):
        assert_valid(path)
    assert read_content_items(objects[0])["Comment"] == ["Be / ? 5"]
    assert objects[0].CompletionFlag == "PARTIAL"


@pytest.mark.parametrize(
    ("modality", "expected"), [("ct", "slices 41, 1 from the feet"), ("ultrasound", "frames 41, 1")]
)
def test_multi_frame_report_lists_most_suspicious_frames(
    modality, expected, prediction, xray_image, tmp_path
):
    frames = tuple(replace(prediction.frame_scores[0], number=number) for number in (40, 0))
    multi_frame = replace(
        prediction, frame_scores=frames, most_suspicious=frames, modality=modality
    )
    report, _ = build_objects(multi_frame, *save_datasets(tmp_path, make_radiograph(xray_image)))
    assert read_content_items(report)["Summary"][0].endswith(f"Most suspicious: {expected}.")


def test_capture_never_rounds_to_0_or_100_percent(prediction, xray_image, tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(cv2, "putText", lambda strip, line, *_: lines.append(line))
    certain = replace(prediction, probabilities={"normal": 0.001, "covid": 0.999})
    build_objects(certain, *save_datasets(tmp_path, make_radiograph(xray_image)))
    assert "normal <1%, COVID-19 >99%" in lines


def test_not_analysed_objects_are_valid(xray_image, tmp_path):
    objects = build_objects(
        None,
        *save_datasets(tmp_path, make_radiograph(xray_image)),
        rejection_reason="It is lateral.",
    )
    for path in save_datasets(tmp_path, *objects):
        assert_valid(path)
    assert read_content_items(objects[0])["Comment"] == ["It is lateral."]


def test_sop_instance_uid_changes_with_any_content(prediction, xray_image, tmp_path):
    image = make_radiograph(xray_image)
    (path,) = save_datasets(tmp_path, image)
    original = build_objects(prediction, path)
    assert get_uids(original) == get_uids(build_objects(prediction, path))
    for dataset in original:
        assert dataset.file_meta.MediaStorageSOPInstanceUID == dataset.SOPInstanceUID
    for changes in (
        {"model": replace(prediction.model, version="99")},
        {"probabilities": dict.fromkeys(prediction.probabilities, 1 / 3)},
        {"warnings": ("Another warning.",)},
    ):
        assert not get_uids(original) & get_uids(
            build_objects(replace(prediction, **changes), path)
        )
    frame = replace(prediction.frame_scores[0], original=prediction.frame_scores[0].original // 2)
    darker = replace(prediction, frame_scores=(frame,), most_suspicious=(frame,))
    assert build_objects(darker, path)[1].SOPInstanceUID != original[1].SOPInstanceUID
    image.PatientName = "Corrected^Name"
    assert not get_uids(original) & get_uids(
        build_objects(prediction, *save_datasets(tmp_path, image))
    )


def test_source_rejects_mixed_patients_and_own_results(prediction, xray_image, tmp_path):
    image = make_radiograph(xray_image)
    series = {key: image.get(key) for key in ("StudyInstanceUID", "SeriesInstanceUID")}
    paths = save_datasets(tmp_path, image, make_radiograph(xray_image, PatientID="other", **series))
    with pytest.raises(NoStudyError, match="more than one patient"):
        DicomSource.read(Series("1.2", tuple(paths)))
    (capture,) = save_datasets(tmp_path, build_objects(prediction, paths[0])[1])
    assert find_inputs([tmp_path]).strays == (capture,)
    with pytest.raises(NoStudyError, match="itself a result"):
        DicomSource.read(capture)
