"""The workflow of docs/history.md: record, confirm, export, evaluate, retrain, compare."""

import json
import shutil
from collections import Counter

import numpy as np

from support.commands import run_lungserve
from support.hospital import NAME, make_radiograph
from support.http_server import post_file, start_http_server
from support.images import encode_dataset, make_striped_image

# At this site each diagnosis has another class's stripes, so the first version is always wrong.
PATTERNS = {"normal": "pneumonia", "pneumonia": "covid", "covid": "normal"}


def test_site_evaluates_and_retrains_on_confirmed_cases(tiny_repository, tmp_path):
    models = shutil.copytree(tiny_repository, tmp_path / "models")
    env = {"LUNGSERVE_HISTORY": str(tmp_path / "history.db")}
    rng, data, served = np.random.default_rng(7), tmp_path / "site", Counter()
    manifest = data / "manifest.csv"

    def evaluate(*options, expect):
        options = ["--data", manifest, "--model-repository", models, *options]
        run_lungserve("evaluate", "xray", *options, "--out", tmp_path / "report", expect=expect)
        return json.loads((tmp_path / "report" / "report.json").read_text())

    with start_http_server("gateway", "--embedded", "--model-repository", models, env=env) as http:
        for index, diagnosis in enumerate([*PATTERNS] * 30):
            pixels = make_striped_image(PATTERNS[diagnosis], rng)
            dicom = encode_dataset(make_radiograph(pixels, PatientID=f"MRN-{index % 30}"))
            result = post_file(http, dicom, f"{NAME}.dcm").json()
            if not result["error"]:
                case_url = f"/v1/cases/{result['case']}"
                http.patch(case_url, json={"diagnosis": diagnosis}).raise_for_status()
                served[diagnosis, result["label"]] += 1
    process = run_lungserve("history", "export", data, expect=0, env=env)
    assert f"Wrote {served.total()} cases" in process.stdout
    for file in data.rglob("*.*"):
        for identifier in (b"MRN-", b"mrn-", NAME.encode()):
            assert identifier not in bytes(file.relative_to(data)) + file.read_bytes()

    before = evaluate("--split", "all", expect=0)["pooled"]
    assert (before["cases"], before["patients"]) == (served.total(), 30)
    matrix = before["confusion"]
    scored = Counter({(row, label): n for row in matrix for label, n in matrix[row].items()})
    assert (served - scored).total() < 0.05 * served.total()

    recipe = ["--backbone", "tiny", "--size", 64, "--epochs", 12]
    run_lungserve("train", "xray", "--data", manifest, *recipe, "--out", tmp_path / "run", expect=0)
    run_lungserve("export", tmp_path / "run", "--model-repository", models, expect=0)
    # Version 1 accepted every recorded image and never abstains, and the 18 test images are a
    # random sample. All checks of errors keep the default tolerance.
    tolerances = ["--tolerance", "unanswered=0.25", "--tolerance", "undecided=0.25"]
    after = evaluate("--version", 2, "--against", 1, *tolerances, expect=0)
    assert (after["split"], after["pooled"]["patients"]) == ("test", 6)
    assert after["pooled"]["most_probable"]["accuracy"]["value"] > 0.6
    changes = evaluate("--version", 1, "--against", 2, expect=1)["against"]["changes"]
    assert {"wrong", "accuracy", "covid_missed"} <= {c["check"] for c in changes if c["worse"]}
