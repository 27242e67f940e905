import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve_training.data.dataset import Example, load_examples
from lungserve_training.data.frames import load_frames
from lungserve_training.data.splits import assign_folds, assign_splits
from lungserve_training.errors import TrainingError
from lungserve_training.fitting.plan import Plan
from lungserve_training.recipes import load_recipe
from support.images import encode_dicom, encode_image

CLEAN = "path,label,patient\nscans/a.png,covid,1\nscans/b.png,normal,2\n"


@pytest.fixture
def load_manifest(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in "ab":
        (tmp_path / "scans" / f"{name}.png").touch()

    def load(text, model="xray", labels=None):
        (tmp_path / "data.csv").write_bytes(text.encode())
        return load_examples(tmp_path / "data.csv", model, labels=labels)

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("/", "\\"),
        "Our study\n\n" + CLEAN + ",,\n\n",
        'Patient ID,Label,Path,Notes\n2,Normal,scans/b.png,"a, b"\n1,COVID-19,scans/a.png\n',
        CLEAN + "scans/a.png,covid,1\n",
        CLEAN.upper(),
        CLEAN.replace("covid", "covid\0").replace("2", "\u200b2"),
        CLEAN + CLEAN,
        CLEAN.replace("scans/", "D:\\Study 3\\scans\\"),
        CLEAN.replace("scans/", "\\\\archive\\share\\scans\\"),
        CLEAN.replace(",", ";").replace("1", "1,0"),
        'path,label,patient,comment\nscans/a.png,covid,1,"two\nlines"\nscans/b.png,normal,2\n',
    ],
)
def test_manifest_variants_load_identically(load_manifest, text):
    assert load_manifest(text) == load_manifest(CLEAN)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,class\n", "header row"),
        (CLEAN + "scans/c.png,covid,3\n", "line 4: .*c.png does not exist"),
        (CLEAN + "scans/a.png,normal,1\n", "listed before"),
        (CLEAN.replace("normal", ""), "line 3: the label is empty"),
        (CLEAN.replace("normal", "covid"), "two classes"),
        (CLEAN.replace(",2", ","), "no patient ID"),
        (CLEAN.replace(",2", ",N/A"), "line 3: .*no patient ID"),
        (CLEAN.replace(",2", ",1.23E+11"), "line 3: a spreadsheet has rounded"),
        (CLEAN.replace("normal", "2"), "line 3: the label is 2.*--labels"),
        (CLEAN.replace("normal", "#N/A"), "line 3: .*missing value"),
        (CLEAN.replace(",1", ',"1'), "line 2: a quotation mark"),
        (CLEAN.replace("scans/", "C:\\other\\c"), "line 2: .*Windows path"),
        (CLEAN.replace("scans/a", "C:/x/scans/a").replace("scans/b", "C:/y/scans/b"), "line 3"),
        (CLEAN.replace("a.png", "a" * 300), "line 2: .*does not exist"),
    ],
)
def test_invalid_manifest_error_names_cause(load_manifest, text, cause):
    with pytest.raises(TrainingError, match=cause):
        load_manifest(text)


def test_numeric_labels_load_with_mapping(load_manifest):
    numbered = CLEAN.replace("covid", "0").replace("normal", "2.0")
    assert load_manifest(numbered, labels={"0": "COVID-19", "2": "Normal"}) == load_manifest(CLEAN)


def test_optional_columns_ignore_case(load_manifest):
    text = "path,label,patient,source,subtype\n"
    text += "scans/a.png,pneumonia,1,St_Ann,Viral\nscans/b.png,normal,2,ST_ANN,NA\n"
    assert [(e.source, e.subtype) for e in load_manifest(text)] == [
        ("st_ann", "viral"),
        ("st_ann", ""),
    ]


def test_router_labels_are_modalities(load_manifest):
    text = "path,label,patient,modality\nscans/a.png,covid,1,CT\nscans/b.png,covid,2,X-ray\n"
    assert [example.label for example in load_manifest(text, "router")] == ["ct", "xray"]


def test_patient_comes_from_directory_tag_or_pattern(tmp_path, xray_image):
    files = {
        "COVID/ann/1.png": encode_image(xray_image, "PNG"),
        "COVID/x.dcm": encode_dicom(xray_image, PatientID="77"),
        "Normal/.DS_Store": b"",
        "Normal/bob/1.png": encode_image(xray_image, "PNG"),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    examples = load_examples(tmp_path, "xray")
    assert [(e.label, e.patient) for e in examples] == [
        ("covid", "ann"),
        ("covid", "77"),
        ("normal", "bob"),
    ]

    (tmp_path / "Normal" / "p9_2.png").write_bytes(b"")
    with pytest.raises(TrainingError, match="--patient-pattern"):
        load_examples(tmp_path, "xray")
    examples = load_examples(tmp_path, "xray", "^[^_]+")
    assert examples[-1].patient == "p9"
    with pytest.raises(TrainingError, match=r"(?s)1 of 4 images.*p9_2\.png is empty"):
        load_frames(examples)


@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from("ab"))), st.integers(0, 99))
def test_each_patient_is_in_one_partition(extra, seed):
    pairs = [(f"{label}{n}", label) for label in "ab" for n in range(3)] + extra
    examples = [
        Example(str(row), label, str(patient)) for row, (patient, label) in enumerate(pairs)
    ]
    for assign, column in ((assign_splits, "split"), (assign_folds, "fold")):
        assigned = assign(examples, seed=seed)
        assert assigned == assign(examples, seed=seed)
        assert sorted(e.path for e in assigned) == sorted(e.path for e in examples)
        assert len({(e.patient, getattr(e, column)) for e in assigned}) == len(
            {e.patient for e in examples}
        )


def test_patient_split_is_the_same_in_every_variant():
    labels_and_subtypes = [
        ("normal", ""),
        ("covid", ""),
        ("pneumonia", "viral"),
        ("pneumonia", "bacterial"),
    ] * 5
    examples = [
        Example(str(n), label, str(n), subtype=subtype)
        for n, (label, subtype) in enumerate([*labels_and_subtypes, ("unused", "")])
    ]
    recipes = [load_recipe("multimodal-vgg19", name) for name in ("1A", "1B", "xray")]
    recipes += [load_recipe("res-covnet", f"model-{n}") for n in range(1, 6)]
    assignments = {
        (e.patient, e.split) for recipe in recipes for e in Plan.create(recipe, examples).examples
    }
    assert len(assignments) == len(labels_and_subtypes)
    for cross_validate in (False, True):
        with pytest.raises(TrainingError, match="no image of unused"):
            Plan.create(load_recipe("xray", cross_validate=cross_validate), examples)


def test_error_limit_must_name_a_known_class(tmp_path):
    def create_plan(limit):
        (tmp_path / "r.toml").write_text(f'base = "xray"\ncautious.mistakes.{limit} = 0.01')
        examples = [Example(str(n), ("normal", "covid")[n % 2], str(n)) for n in range(6)]
        return Plan.create(load_recipe(str(tmp_path / "r.toml")), examples)

    assert create_plan("COVID-19.Normal").recipe.cautious.mistakes["covid"] == {"normal": 0.01}
    with pytest.raises(TrainingError, match="names covd, but the classes are normal, covid"):
        create_plan("covd.normal")


def test_patient_in_two_splits_is_rejected():
    examples = [Example("1", "a", "ann", split="train"), Example("2", "a", "ann", split="test")]
    with pytest.raises(TrainingError, match="One patient is in split train"):
        assign_splits(examples, seed=0)


def test_pattern_and_tag_take_precedence_over_directory(tmp_path, xray_image):
    for label in ("covid", "normal"):
        for day in ("monday", "friday"):
            (tmp_path / label / day).mkdir(parents=True)
            (tmp_path / label / day / f"{label}7_x").write_bytes(
                encode_dicom(xray_image, PatientID=label)
            )
    assert {e.patient for e in load_examples(tmp_path, "xray")} == {"covid", "normal"}
    assert {e.patient for e in load_examples(tmp_path, "xray", "^[^_]+")} == {"covid7", "normal7"}


def test_cross_validation_keeps_test_split():
    splits = ["train", "val", "train", "test"] * 2
    examples = [
        Example(str(n), "ab"[n // 4], str(n), split=split, fold=str(n % 4))
        for n, split in enumerate(splits)
    ]
    assert [e.path for e in assign_folds(examples, seed=0) if e.split == "test"] == ["3", "7"]
    assert {e.split for e in assign_folds(examples, seed=0, replace_split=True)} == {"train"}
