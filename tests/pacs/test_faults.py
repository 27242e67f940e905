"""Kills, outages, full disks and failing decoders lose no study."""

import os
import resource
import shutil
import tarfile
import threading
import time
from collections import Counter
from pathlib import Path

import grpc
import pytest
from pydicom import dcmread, uid

from lungserve import Client
from lungserve.utils.processes import find_free_ports
from lungserve_gateway.history.cases import CaseSearch
from lungserve_gateway.history.store import open_history
from lungserve_gateway.pacs import inference_worker, storage_scp
from lungserve_gateway.pacs.settings import Destination
from lungserve_gateway.pacs.spool import Spool
from support.commands import wait_until
from support.hospital import (
    CAPTURE,
    PATIENT,
    REPORT,
    get_evidence_uids,
    get_predecessor_uids,
    get_uids,
    list_spool_entries,
    make_ct_series,
    make_radiograph,
    read_content_items,
    request_association,
    save_datasets,
    send_instances,
    start_archive,
    start_pacs_command,
)
from support.proxy import start_proxy


def test_100_studies_get_one_report_each_despite_repeated_kills(spool, archive, xray_image):
    images = [make_radiograph(xray_image[::2, ::2].copy(), PatientID=f"P{n}") for n in range(100)]
    (port,) = find_free_ports(1)
    acknowledged, stop = [], threading.Event()

    def send_until_acknowledged():
        for image in images:
            while send_instances(port, image) != [0] and not stop.wait(0.2):
                pass
            acknowledged.append(image)

    sender = threading.Thread(target=send_until_acknowledged)
    sender.start()
    arguments = (spool, f"ARCHIVE@127.0.0.1:{archive.port}", "--embedded")
    try:
        for progress, expected_count in (
            (acknowledged, 10),
            *((archive.stored, count) for count in (25, 90, 151)),
        ):
            with start_pacs_command(*arguments, port=port) as process:
                wait_until(lambda: len(progress) >= expected_count)  # noqa: B023
                process.kill()
        with start_pacs_command(*arguments, port=port):
            wait_until(lambda: len(acknowledged) == 100 and not list_spool_entries(spool))
    finally:
        stop.set()
        sender.join()
    for sop_class in (REPORT, CAPTURE):
        # A kill just after a C-STORE response makes it send that object again, unchanged.
        distinct = {
            (e.StudyInstanceUID, e.SOPInstanceUID, e.ContentTime) for e in archive.find(sop_class)
        }
        assert Counter(study for study, *_ in distinct) == {e.StudyInstanceUID: 1 for e in images}


def test_kill_after_any_rename_yields_one_report(
    start_service, spool, archive, xray_image, tmp_path, monkeypatch
):
    image, snapshots = make_radiograph(xray_image), []
    (closed_port,) = find_free_ports(1)

    def add_snapshot(move):
        def move_and_copy(source, target, **options):
            move(source, target, **options)
            snapshots.append(shutil.copytree(spool, tmp_path / f"snapshot{len(snapshots)}"))

        return move_and_copy

    with monkeypatch.context() as patch, start_service(send_to=closed_port) as service:
        patch.setattr(os, "rename", add_snapshot(os.rename))
        patch.setattr(os, "replace", add_snapshot(os.replace))
        send_instances(service.port, image)
        wait_until(lambda: service.get_metric("pacs_inputs_total", "reported"))
    assert len(snapshots) >= 6
    monkeypatch.setattr("random.uniform", min)
    with start_archive(closed_port) as restarted:
        for snapshot in snapshots:
            restarted.stored.clear()
            # A second inference would now give other UIDs, as a new model would.
            with start_service(
                spool_directory=snapshot,
                send_to=closed_port,
                operating_point="screening",
                metrics_port=None,
            ):
                wait_until(lambda: not list_spool_entries(snapshot))  # noqa: B023
            assert (len(restarted.find(REPORT)), len(restarted.find(CAPTURE))) == (1, 1)


def test_studies_survive_outages_of_triton_and_the_archive(
    start_service, spool, triton, xray_image
):
    down, (closed_port,) = threading.Event(), find_free_ports(1)
    down.set()

    def abort_if_down(context):
        if down.is_set():
            context.abort(grpc.StatusCode.UNAVAILABLE, "down")

    with (
        start_proxy(triton.url, before_infer=abort_if_down) as proxy,
        Client(proxy.url, retry_s=0.2) as client,
        start_service(client=client, send_to=closed_port) as service,
    ):
        assert send_instances(service.port, make_radiograph(xray_image)) == [0]
        wait_until(lambda: service.get_metric("pacs_inputs_total", "postponed"))
        down.clear()
        wait_until(lambda: service.get_metric("pacs_deliveries_total", "unreachable") > 1)
        with start_archive(closed_port) as restarted:
            wait_until(lambda: not list_spool_entries(spool))
    assert len(restarted.stored) == 2


def test_inference_deadline_is_minutes(start_service, archive, triton, xray_image):
    remaining_s = []
    with (
        start_proxy(
            triton.url, before_infer=lambda call: remaining_s.append(call.time_remaining())
        ) as proxy,
        Client(proxy.url) as client,
        start_service(client=client) as service,
    ):
        send_instances(service.port, make_radiograph(xray_image))
        wait_until(lambda: archive.stored)
    assert min(remaining_s) > 300


def test_command_starts_and_reports_while_the_database_is_down(spool, archive, xray_image):
    (closed_port,) = find_free_ports(1)
    history = ("--history", f"postgresql://me@127.0.0.1:{closed_port}/db", "--history-days", 9)
    with start_pacs_command(
        spool, f"ARCHIVE@127.0.0.1:{archive.port}", "--embedded", *history
    ) as process:
        assert send_instances(process.port, make_radiograph(xray_image)) == [0]
        wait_until(lambda: len(archive.stored) == 2)
    assert len(list_spool_entries(spool, "cases")) == 1


def test_only_first_refusal_of_a_slice_changes_its_job(spool, xray_image, tmp_path):
    store = Spool(spool, 10**9)
    store.add_instance(
        *save_datasets(tmp_path, make_radiograph(xray_image)), "series-a", "1", is_series=False
    )
    job = store.snapshot_job("series-a")
    assert [store.mark_refused("series-a", name) for name in "122"] == [False, True, False]
    assert not store.commit_job(job, {"a.dcm": b"complete"})
    store.close()


def test_database_outage_delays_no_result_and_loses_no_case(
    start_service, spool, archive, xray_image, tmp_path
):
    def rename_table(old, new):
        with history.database.begin_write() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    with (
        open_history(str(tmp_path / "history.db")) as history,
        start_service(history=history) as service,
    ):
        rename_table("frames", "away")
        send_instances(service.port, make_radiograph(xray_image))
        wait_until(
            lambda: (
                len(archive.stored) == 2 and service.get_metric("history_writes_total", "failed")
            )
        )
        assert history.find_cases(CaseSearch()).total == 0
        rename_table("away", "frames")
        wait_until(lambda: not list_spool_entries(spool))
        assert history.find_cases(CaseSearch(patient=PATIENT)).total == 1


def test_archive_without_sr_or_explicit_vr_gets_the_captures(start_service, spool, xray_image):
    with (
        start_archive(
            sop_classes=[CAPTURE], syntaxes=[uid.ImplicitVRLittleEndian]
        ) as legacy_archive,
        start_service(send_to=legacy_archive.port) as service,
    ):
        name = {"SpecificCharacterSet": "ISO_IR 192", "PatientName": "王^小东"}
        send_instances(
            service.port, make_radiograph(xray_image, **name), make_radiograph(xray_image, **name)
        )
        wait_until(
            lambda: (
                len(legacy_archive.stored) == 2
                and service.get_metric("pacs_deliveries_total", "refused")
            )
        )
        wait_until(lambda: len(list_spool_entries(spool)) == 2)
    assert all(path.name.endswith(".report.dcm") for path in list_spool_entries(spool))
    assert legacy_archive.stored[0].PatientName == "王^小东"


def test_refused_object_is_retried_and_blocks_no_other(start_service, spool, archive, xray_image):
    archive.get_status = lambda result: 0xA700 if result.PatientID == "refused" else 0
    with start_service(object_kinds=("report",)) as service:
        send_instances(
            service.port,
            make_radiograph(xray_image, PatientID="refused"),
            make_radiograph(xray_image),
        )
        wait_until(
            lambda: archive.stored and service.get_metric("pacs_deliveries_total", "refused")
        )
        archive.get_status = lambda result: 0
        wait_until(lambda: not list_spool_entries(spool))
    assert [result.SOPClassUID for result in archive.stored] == [REPORT, REPORT]


def test_damaged_image_is_reported_kept_and_evicted_when_space_is_needed(
    start_service, spool, archive, xray_image
):
    damaged, intact = make_radiograph(xray_image), make_radiograph(xray_image)
    pixels, damaged.PixelData = damaged.PixelData, damaged.PixelData[:-10_000]
    with start_service(spool_limit_bytes=500_000, object_kinds=("report",)) as service:
        assert send_instances(service.port, damaged) == [0]
        wait_until(lambda: service.get_metric("pacs_inputs_total", "failed"))
        service.wait_until_idle()
        (kept,) = list_spool_entries(spool)
        assert "is truncated" in (kept / "reason.txt").read_text()
        assert read_content_items(*archive.stored)["Comment"] == ["The input cannot be decoded."]
        damaged.PixelData = pixels
        for image in (intact, damaged):
            assert send_instances(service.port, image) == [0]
            wait_until(lambda: not list_spool_entries(spool))
    expected = [get_uids([image]) for image in (damaged, intact, damaged)]
    assert [get_evidence_uids(report) for report in archive.stored] == expected
    assert get_predecessor_uids(archive.stored[2]) == get_uids(archive.stored[:1])


@pytest.mark.parametrize("error_type", [RuntimeError, MemoryError, BaseException])
def test_crashing_job_fails_with_a_report_and_no_patient_data_in_the_log(
    error_type, start_service, spool, archive, client, xray_image, monkeypatch, caplog
):
    predict = client.predict

    def predict_or_raise(source, **options):
        if (patient := dcmread(source).PatientID) != PATIENT:
            raise error_type(patient)
        return predict(source, **options)

    monkeypatch.setattr(client, "predict", predict_or_raise)
    monkeypatch.setattr(inference_worker, "_MAX_CRASH_COUNT", 3)
    with start_service(object_kinds=("report",)) as service:
        send_instances(
            service.port,
            make_radiograph(xray_image, PatientID="poison"),
            make_radiograph(xray_image),
        )
        service.wait_until_idle()
    reports = {report.PatientID: read_content_items(report) for report in archive.stored}
    assert reports["poison"]["Comment"] == ["Processing failed 3 times."]
    assert "Probability of covid" in reports[PATIENT]
    assert len(list_spool_entries(spool, "failed")) == 1
    assert error_type.__name__ in caplog.text
    assert "poison" not in caplog.text


def test_rle_file_with_a_spare_byte_does_not_stop_the_service(
    start_service, archive, shared, xray_image
):
    images = [
        dcmread(shared / "samples/regressions/rle_one_spare_byte.dcm"),
        make_radiograph(xray_image),
    ]
    with start_service(object_kinds=("report",)) as service:
        assert send_instances(service.port, *images) == [0, 0]
        service.wait_until_idle()
        assert service.get_metric("pacs_inputs_total", "postponed") == 0
    assert set().union(*map(get_evidence_uids, archive.stored)) == get_uids(images)


def test_write_error_answers_out_of_resources_and_marks_the_series_partial(spool, archive, shared):
    first, second = make_ct_series(shared, 2)
    options = ("--embedded", "--only", "report")
    with start_pacs_command(spool, f"ARCHIVE@127.0.0.1:{archive.port}", *options) as process:
        association = request_association(process.port, [first])
        assert association.send_c_store(first).Status == 0
        # As on a full disk, the kernel fails item write past the limit.
        for limit_bytes in (0, 100_000):
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit_bytes, -1))
            assert association.send_c_store(second).Status == 0xA700
        association.release()
        wait_until(lambda: archive.stored)
    assert "slices may be missing" in read_content_items(*archive.stored)["Comment"][0]
    assert not list((spool / "incoming").glob("[0-9a-f]*"))


def test_spool_of_release_0_3_0_is_processed_whole(
    start_service, spool, archive, xray_image, tmp_path, monkeypatch
):
    """Patient P1 is in the outbox, P2 failed, P3 is staged, P4 waits, and P5's series is open."""
    with tarfile.open(Path(__file__).with_name("spool_0_3_0.tar.xz")) as tar:
        tar.extractall(spool)
    stored_uids = get_uids(map(dcmread, spool.glob("**/*.report.dcm")))
    # Receipts are stored by destination.
    monkeypatch.setattr(Destination, "__str__", lambda self: "ARCHIVE@127.0.0.1:104")
    monkeypatch.setattr(storage_scp, "_UNFINISHED_QUIET_PERIODS", 1)
    with (
        open_history(str(tmp_path / "history.db")) as history,
        start_service(history=history, object_kinds=("report",)) as service,
    ):
        service.wait_until_idle()
        identifiers = {
            "StudyInstanceUID": "2.25.1",
            "SeriesInstanceUID": "2.25.1.1",
            "SOPInstanceUID": "2.25.1.1.1",
        }
        send_instances(service.port, make_radiograph(xray_image, PatientID="P1", **identifiers))
        wait_until(lambda: service.get_metric("pacs_inputs_total", "resent") == 2)
        cases = history.find_cases(CaseSearch()).cases
    assert sorted(case.patient for case in cases) == ["P1", "P3", "P4"]
    reports = sorted(archive.stored, key=lambda report: report.PatientID)
    assert [report.PatientID for report in reports] == ["P1", "P3", "P4", "P5"]
    assert get_uids(reports[:2]) == stored_uids
    assert get_evidence_uids(reports[3]) == {"2.25.5.1.1", "2.25.5.1.2"}
    (failed,) = list_spool_entries(spool)
    assert (failed / "reason.txt").exists()


def test_slice_that_arrives_during_inference_is_not_lost(spool, xray_image, tmp_path):
    first, second = save_datasets(
        tmp_path, make_radiograph(xray_image), make_radiograph(xray_image)
    )
    store = Spool(spool, 10**9)
    store.add_instance(first, "series-a", "1", is_series=False)
    job = store.snapshot_job("series-a")
    store.add_instance(second, "series-a", "2", is_series=False)
    assert not store.commit_job(job, {"a.dcm": b"stale"})
    assert not store.commit_job(job, {}, "stale")
    assert len(store.snapshot_job("series-a").files) == 2
    assert not list_spool_entries(spool, "outbox", "incoming")
    store.close()


@pytest.mark.parametrize(("directory", "days"), [("incoming", 1), ("failed", 8), ("receipts", 91)])
def test_old_entries_expire(spool, directory, days):
    store = Spool(spool, 1)
    for name in ("old", "new"):
        (spool / directory / name).touch()
    os.utime(spool / directory / "old", (0, time.time() - days * 24 * 3600))
    store.remove_expired_entries()
    assert [path.name for path in list_spool_entries(spool, directory)] == ["new"]
    store.close()
