"""The export of confirmed cases."""

import csv
import stat
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve_gateway.history.cases import CaseUpdate
from lungserve_gateway.history.errors import HistoryError
from lungserve_gateway.history.export import (
    Exclusion,
    assign_splits,
    export_cases,
    normalize_patient_id,
    select_cases,
)
from lungserve_gateway.history.store import open_history


def export_rows(history, directory):
    manifest = export_cases(history, select_cases(history.list_confirmed_cases()).cases, directory)
    with manifest.open(encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def test_pseudonyms_are_stable_and_specific_to_the_history(history, make_case, tmp_path):
    new_cases = [
        make_case(
            patient=patient,
            diagnosis="covid",
            name="Smith.dcm",
            accession="ACC1",
            frame_count=count,
        )
        for patient, count in (("MRN-1", 1), ("mrn-1", 2), ("MRN-2", 1))
    ]
    with open_history(str(tmp_path / "other_history.db")) as other_history:
        for new_case in (*new_cases, make_case()):
            history.save_case(new_case)
            other_history.save_case(new_case)
        other_rows = export_rows(other_history, tmp_path / "other_rows")
    rows = export_rows(history, directory := tmp_path / "first")
    assert sorted(Counter(row["patient"] for row in rows).values()) == [1, 3]
    assert sorted(Counter(row["clip"] for row in rows).values()) == [2, 2]
    assert rows == export_rows(history, tmp_path / "second")
    assert not {row["patient"] for row in rows} & {row["patient"] for row in other_rows}
    assert {(directory / row["path"]).read_bytes() for row in rows} == {
        new_case.frames[0].image for new_case in new_cases
    }
    for secret in ("mrn", "smith", "acc1,", *(new_case.case.id for new_case in new_cases)):
        assert secret not in (directory / "manifest.csv").read_text().lower()
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    with pytest.raises(HistoryError, match="exists already"):
        export_rows(history, directory)


def test_patient_keeps_split_as_history_grows(history, make_case, tmp_path):
    new_cases = [make_case(diagnosis="covid") for _ in range(15)]
    for new_case in new_cases[:5]:
        history.save_case(new_case)
    before = {row["patient"]: row["split"] for row in export_rows(history, tmp_path / "before")}
    for new_case in (
        *new_cases[5:],
        make_case(diagnosis="normal", patient=new_cases[0].case.patient),
    ):
        history.save_case(new_case)
    history.update_case(new_cases[1].case.id, CaseUpdate(diagnosis="pneumonia"))
    after = {(row["patient"], row["split"]) for row in export_rows(history, tmp_path / "after")}
    assert Counter(before.values()) == {"train": 3, "val": 1, "test": 1}
    assert after > before.items()
    assert len(after) == 15


def test_split_survives_deletion_and_patient_id_correction(history, make_case, tmp_path):
    def add_case(patient):
        history.save_case(new_case := make_case(diagnosis="covid", patient=patient))
        return new_case.case.id

    ids = [add_case(str(number)) for number in range(10)]
    before = {row["patient"]: row["split"] for row in export_rows(history, tmp_path / "before")}
    for number, old_id in enumerate(ids):
        history.delete_case(old_id)
        ids[number] = add_case(str(number))
    recreated = export_rows(history, tmp_path / "recreated")
    assert {row["patient"]: row["split"] for row in recreated} == before
    for case_id in ids:
        history.update_case(case_id, CaseUpdate(patient=f"corrected {case_id}"))
    corrected = export_rows(history, tmp_path / "corrected")
    assert [row["split"] for row in corrected] == [row["split"] for row in recreated]


def test_selection_excludes_unsafe_and_duplicate_cases(make_case):
    def make_confirmed(**changes):
        return make_case(**{"diagnosis": "covid", "patient": "1"} | changes).case

    valid, duplicate, lettered = (
        make_confirmed(image=b"a"),
        make_confirmed(image=b"a"),
        make_confirmed(lettered=True),
    )
    anonymous, conflicting = (
        make_confirmed(patient=""),
        [make_confirmed(image=b"b"), make_confirmed(image=b"b", diagnosis="normal")],
    )
    selection = select_cases([valid, duplicate, lettered, anonymous, *conflicting])
    assert selection.cases == [valid]
    assert selection.excluded == {
        Exclusion.DUPLICATE: [duplicate.id],
        Exclusion.BURNED_IN_TEXT: [lettered.id],
        Exclusion.NO_PATIENT: [anonymous.id],
        Exclusion.CONFLICT: [case.id for case in conflicting],
    }
    assert select_cases([lettered], allow_burned_in_text=True).cases == [lettered]


@given(
    sizes=st.lists(st.integers(3, 12), min_size=1, max_size=3),
    previous=st.lists(
        st.tuples(st.sampled_from("aAbB"), st.sampled_from(["train", "val", "test"]))
    ),
)
def test_splits_are_stratified_and_keep_training_patients(sizes, previous, make_case):
    cases = [
        make_case(diagnosis=str(index)).case
        for index, size in enumerate(sizes)
        for _ in range(size)
    ]
    splits = assign_splits(cases, previous)
    assert len({(case.diagnosis, splits[case.patient]) for case in cases}) == 3 * len(sizes)
    assert all(
        splits[normalize_patient_id(name)] == "train"
        for name, split in previous
        if split == "train"
    )
