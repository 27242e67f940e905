"""Orthanc and dcmtk against the installed command."""

import io
import json
import re
import subprocess
from contextlib import contextmanager

import httpx
import pydicom
from pydicom import uid
from pydicom.dataelem import DataElement
from pynetdicom import AE

from lungserve.utils.processes import find_free_ports, is_port_open
from lungserve_gateway.history.cases import CaseSearch
from lungserve_gateway.history.store import open_history
from support.commands import start_lungserve, wait_until
from support.hospital import (
    NAME,
    PATIENT,
    REPORT,
    find_program,
    get_evidence_uids,
    get_uids,
    list_spool_entries,
    make_ct_series,
    make_radiograph,
    save_datasets,
    start_pacs_command,
)
from support.images import encode_dataset


@contextmanager
def start_orthanc(directory, http_port, dicom_port, lungserve_port):
    config = {
        "StorageDirectory": str(directory),
        "IndexDirectory": str(directory),
        "HttpPort": http_port,
        "DicomPort": dicom_port,
        "DicomAet": "ORTHANC",
        "DicomAlwaysAllowStore": False,
        "DicomModalities": {"lungserve": ["LUNGSERVE", "127.0.0.1", lungserve_port]},
    }
    directory.mkdir()
    (directory / "orthanc.json").write_text(json.dumps(config))
    command = [find_program("Orthanc"), directory / "orthanc.json"]
    with (
        subprocess.Popen(command, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{http_port}", timeout=60, trust_env=False) as api,
    ):
        try:
            wait_until(lambda: is_port_open(http_port))
            yield api
        finally:
            process.kill()


def test_orthanc_and_dcmtk(triton, spool, shared, radiograph_path, xray_image, tmp_path):
    http_port, dicom_port = find_free_ports(2)
    # The real radiograph, in JPEG 2000.
    image, slices = pydicom.dcmread(radiograph_path), make_ct_series(shared, 6)
    image.SpecificCharacterSet, image.PatientName = "ISO_IR 192", "Иванов^Иван"
    database = tmp_path / "history.db"
    with (
        start_pacs_command(
            *(spool, f"ORTHANC@127.0.0.1:{dicom_port}", "--url", triton.url, "--history", database),
            env={
                "LUNGSERVE_PACS_ALLOW": "ORTHANC@127.0.0.1, STORESCU,ECHOSCU",
                "LUNGSERVE_PACS_TLS_CERT": "",
                "LUNGSERVE_LOG_FORMAT": "json",
            },
        ) as service,
        start_orthanc(tmp_path / "orthanc", http_port, dicom_port, service.port) as api,
    ):

        def post_json(path, **options):
            return api.post(path, **options).raise_for_status().json()

        def download_instances(study):
            files = [f"/instances/{e['ID']}/file" for e in api.get(f"{study}/instances").json()]
            return [pydicom.dcmread(io.BytesIO(api.get(file).content)) for file in files]

        post_json("/modalities/lungserve/echo", json={})
        stored = [
            post_json("/instances", content=encode_dataset(item)) for item in (image, *slices)
        ]
        studies = list(dict.fromkeys(item["ParentStudy"] for item in stored))
        post_json("/modalities/lungserve/store", json=studies)
        wait_until(lambda: not list_spool_entries(spool))
        assert len(api.get("/studies").json()) == 2
        for study, sources in zip(studies, ([image], slices), strict=True):
            results = [
                item
                for item in download_instances(f"/studies/{study}")
                if item.SOPInstanceUID not in get_uids(sources)
            ]
            assert sorted(item.Modality for item in results) == ["OT", "SR"]
            assert all(item.PatientName == sources[0].PatientName for item in results)
            assert get_evidence_uids(*(e for e in results if e.SOPClassUID == REPORT)) == get_uids(
                sources
            )
            assert len(api.get(f"/studies/{study}/series").json()) == 3

        # The studies again, now with the results in them.
        post_json("/modalities/lungserve/store", json=studies)
        wait_until(lambda: not list_spool_entries(spool))
        assert len(api.get("/instances").json()) == 11

        address = ["-aec", "LUNGSERVE", "127.0.0.1", str(service.port)]
        subprocess.run([find_program("echoscu"), *address], check=True)
        intact, damaged = make_radiograph(xray_image), make_radiograph(xray_image)
        damaged.add(DataElement("BitsAllocated", "LO", NAME))
        for syntax, path in zip(
            ("-xi", "-xe"), save_datasets(tmp_path, intact, damaged), strict=True
        ):
            subprocess.run([find_program("storescu"), syntax, *address, path], check=True)
        wait_until(lambda: list_spool_entries(spool) == list_spool_entries(spool, "failed") != [])
        assert len(api.get("/instances").json()) == 14

        service.terminate()
        assert service.wait() == 0
        log = service.stderr.read()
    assert any(": reported." in json.loads(line)["message"] for line in log.splitlines()[1:])
    for secret in (NAME[:5], PATIENT, "Иванов", intact.SOPInstanceUID, image.StudyInstanceUID):
        assert secret not in log
    with open_history(str(database)) as history:
        assert history.find_cases(CaseSearch(channel="pacs")).total == 3
        assert history.find_cases(CaseSearch(patient=PATIENT, modality="ct")).cases[0].frames == 6


def test_lossless_file_is_accepted_as_stored_and_not_decompressed_by_the_scu(tmp_path):
    arguments = "pacs", "--embedded", "--port", 0, "--send-to", "PACS@127.0.0.1:1"
    with start_lungserve(*arguments, "--spool", tmp_path / "spool") as service:
        port = int(re.search(r"@127.0.0.1:(\d+)", service.stdout.readline())[1])
        for proposed, expected in (
            ([uid.JPEGLosslessSV1, uid.ExplicitVRLittleEndian], uid.JPEGLosslessSV1),
            ([uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1], uid.ExplicitVRLittleEndian),
            ([uid.JPEGBaseline8Bit, uid.ExplicitVRLittleEndian], uid.ExplicitVRLittleEndian),
        ):
            scu = AE()
            scu.add_requested_context(uid.ComputedRadiographyImageStorage, proposed)
            association = scu.associate("127.0.0.1", port, ae_title="LUNGSERVE")
            (context,) = association.accepted_contexts
            association.release()
            assert context.transfer_syntax == [expected]
