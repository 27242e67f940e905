"""Which instances get which results."""

import socket
import ssl
import stat
from functools import partial
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from lungserve_cli.app import build_app
from lungserve_cli.exit_status import CommandError
from lungserve_gateway.history.cases import CaseSearch
from lungserve_gateway.history.store import open_history
from lungserve_gateway.pacs import storage_scp
from lungserve_gateway.pacs.receipts import Arrival, Receipt
from lungserve_gateway.pacs.settings import AllowedScu, Destination, PacsError, TlsContexts
from support.commands import wait_until
from support.hospital import (
    CAPTURE,
    REPORT,
    get_evidence_uids,
    get_predecessor_uids,
    get_uids,
    list_spool_entries,
    make_ct_series,
    make_radiograph,
    read_content_items,
    request_association,
    send_instances,
    start_archive,
)
from support.proxy import create_self_signed_certificate


def get_finding(report):
    return read_content_items(report)["Finding"][0]


def test_rejected_images_get_one_not_analysed_report_with_the_reason(
    start_service, spool, archive, xray_image
):
    frontal = make_radiograph(xray_image)
    series = {key: frontal.get(key) for key in ("StudyInstanceUID", "SeriesInstanceUID")}
    lateral = make_radiograph(xray_image, ViewPosition="LL", **series)
    noise = make_radiograph(
        np.random.default_rng(0).integers(0, 255, (600, 560), np.uint8), **series
    )
    mr_series = series | {
        "Modality": "MR",
        "SOPClassUID": uid.MRImageStorage,
        "SeriesInstanceUID": "1.2",
    }
    mr_slices = [make_radiograph(xray_image, **mr_series) for _ in range(3)]
    with start_service() as service:
        for _ in range(2):
            assert send_instances(service.port, lateral, noise, *mr_slices, frontal) == [0] * 6
            service.wait_until_idle()
        assert service.get_metric("pacs_instances_total", "not_applicable") == 8
        wait_until(lambda: service.get_metric("pacs_inputs_total", "not_applicable") == 6)
        assert service.get_metric("predictions_total", "pacs") == 1
    assert (len(archive.find(REPORT)), len(archive.find(CAPTURE))) == (4, 1)
    reports = {frozenset(get_evidence_uids(report)): report for report in archive.find(REPORT)}
    assert get_finding(reports[frozenset(get_uids([frontal]))]) != "Not analysed"
    for images, cause in (([lateral], "lateral"), ([noise], "X-ray"), (mr_slices, "modality MR")):
        items = read_content_items(reports[frozenset(get_uids(images))])
        (reason,) = items["Comment"]
        assert items["Finding"] == ["Not analysed"]
        assert not any(name.startswith("Probability") for name in items)
        assert reason.startswith("The input ")
        assert cause in reason
        assert ".dcm" not in reason
        assert "another modality" not in reason
    assert not list_spool_entries(spool)


def test_rejection_is_a_capture_for_an_archive_without_reports(start_service, archive, xray_image):
    with start_service(object_kinds=("capture",)) as service:
        send_instances(service.port, make_radiograph(xray_image, ViewPosition="LL"))
        service.wait_until_idle()
    (capture,) = archive.stored
    assert capture.ImageComments.startswith("Not analysed.")
    assert capture.pixel_array.any()


def test_changed_pixels_get_a_new_result_that_replaces_the_old(start_service, archive, xray_image):
    image = make_radiograph(xray_image)
    with start_service(object_kinds=("report",)) as service:
        for pixels in (xray_image, xray_image[:, ::-1], xray_image * 0, xray_image):
            image.PixelData = pixels.tobytes()
            for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
                image.file_meta.TransferSyntaxUID = syntax
                assert send_instances(service.port, image) == [0]
                service.wait_until_idle()
    reports = archive.stored
    assert [get_finding(report) == "Not analysed" for report in reports] == [0, 0, 1, 0]
    assert len(get_uids(reports)) == 4
    for index, report in enumerate(reports):
        assert get_predecessor_uids(report) == get_uids(reports[:index])


def test_duplicates_and_own_results_produce_no_objects(start_service, spool, archive, xray_image):
    image = make_radiograph(xray_image)
    with start_service() as service:
        send_instances(service.port, image)
        service.wait_until_idle()
    with start_service(operating_point="screening") as service:
        assert send_instances(service.port, image, *archive.stored) == [0, 0, 0]
        wait_until(lambda: service.get_metric("pacs_inputs_total", "resent") == 1)
        assert service.get_metric("pacs_instances_total", "ignored") == 2
    assert len(archive.stored) == 2
    assert not list_spool_entries(spool)


def test_late_slices_are_partial_and_whole_series_replaces_both_reports(
    start_service, spool, archive, shared, tmp_path
):
    slices, sizes = make_ct_series(shared, 14), []
    with (
        open_history(str(tmp_path / "history.db")) as history,
        start_service(history=history) as service,
    ):
        for part in (slices[:12], slices[12:], slices[11:13], slices, slices):
            send_instances(service.port, *part)
            wait_until(lambda: not list_spool_entries(spool))
            sizes.append([case.frames for case in history.find_cases(CaseSearch()).cases])
    assert sizes == [[12], [12], [12], [14], [14]]
    first, late, whole = archive.find(REPORT)
    assert [get_evidence_uids(item) for item in (first, late, whole)] == [
        get_uids(part) for part in (slices[:12], slices[12:], slices)
    ]
    assert [item.CompletionFlag for item in archive.find(REPORT)] == [
        "COMPLETE",
        "PARTIAL",
        "COMPLETE",
    ]
    assert "after the rest had been reported" in read_content_items(late)["Comment"][0]
    assert get_predecessor_uids(whole) == get_uids([first, late])


def test_series_is_collected_across_associations_and_a_restart(
    start_service, spool, archive, shared
):
    slices = make_ct_series(shared)
    with start_service(quiet_period_s=600) as service:
        for item in slices:
            send_instances(service.port, item)
    assert not archive.stored
    with start_service() as service:
        service.wait_until_idle()
    (report,) = archive.find(REPORT)
    assert (get_evidence_uids(report), report.CompletionFlag) == (get_uids(slices), "COMPLETE")


def test_open_transfer_extends_the_quiet_period(start_service, spool, archive, shared, xray_image):
    slices = make_ct_series(shared, 2)
    with start_service(quiet_period_s=0.001) as service:
        slow = request_association(service.port, slices)
        slow.send_c_store(slices[0])
        send_instances(service.port, make_radiograph(xray_image))
        wait_until(lambda: archive.find(REPORT))
        slow.send_c_store(slices[1])
        slow.release()
        service.wait_until_idle()
    assert [get_evidence_uids(report) for report in archive.find(REPORT)[1:]] == [get_uids(slices)]


def test_aborted_transfer_is_partial_and_never_negative(
    start_service, archive, client, shared, monkeypatch
):
    slices = make_ct_series(shared)
    with start_service(quiet_period_s=600) as service:
        association = request_association(service.port, slices)
        for dataset in slices:
            association.send_c_store(dataset)
        association.abort()
    monkeypatch.setattr(storage_scp, "_UNFINISHED_QUIET_PERIODS", 2)
    # Without the defect, these thresholds would make every series negative.
    monkeypatch.setattr(client, "predict", partial(client.predict, thresholds={"covid": 1}))
    with start_service() as service:
        service.wait_until_idle()
    (report,) = archive.find(REPORT)
    assert (report.CompletionFlag, get_finding(report)) == ("PARTIAL", "Inconclusive")
    assert "slices may be missing" in read_content_items(report)["Comment"][0]


@pytest.mark.parametrize(
    ("indices", "cause"), [([*range(6), *range(9, 15)], "gaps"), ([0], "only 1 of its slices")]
)
def test_incomplete_series_is_partial_although_its_transfer_ended(
    indices, cause, start_service, archive, shared
):
    slices = make_ct_series(shared, 15)
    with start_service(object_kinds=("report",)) as service:
        send_instances(service.port, *(slices[index] for index in indices))
        service.wait_until_idle()
    (report,) = archive.stored
    assert report.CompletionFlag == "PARTIAL"
    assert cause in read_content_items(report)["Comment"][0]


def test_patients_with_equal_uids_get_separate_reports(start_service, spool, archive, shared):
    slices = make_ct_series(shared, 4)
    for item in slices[2:]:
        item.PatientID = "other"
    with start_service(quiet_period_s=0.3) as service:
        send_instances(service.port, *slices)
        service.wait_until_idle()
    assert {report.PatientID: get_evidence_uids(report) for report in archive.find(REPORT)} == {
        slices[0].PatientID: get_uids(slices[:2]),
        "other": get_uids(slices[2:]),
    }


def test_instance_without_study_uid_is_refused(start_service, spool, xray_image):
    with start_service() as service:
        assert send_instances(service.port, make_radiograph(xray_image, StudyInstanceUID="")) == [
            0xA900
        ]
    assert not list_spool_entries(spool)
    assert not list_spool_entries(spool, "incoming")


@pytest.mark.parametrize("batch", [3, 1])
def test_full_spool_refuses_instances_and_its_files_are_private(
    batch, start_service, spool, archive, shared, monkeypatch
):
    slices = make_ct_series(shared, 3)
    with start_service(quiet_period_s=600, spool_limit_bytes=1_200_000) as service:
        replies = [send_instances(service.port, *slices[n : n + batch]) for n in range(0, 3, batch)]
        assert list(chain(*replies)) == [0, 0, 0xA700]
        assert service.get_metric("pacs_spool_bytes") > 10**6
        assert service.get_metric("pacs_spool_items", "waiting") == 1
    for path in (spool, *spool.rglob("*")):
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        assert slices[0].SeriesInstanceUID not in str(path)
    monkeypatch.setattr(storage_scp, "_UNFINISHED_QUIET_PERIODS", 2)
    with start_service(quiet_period_s=0.01) as service:
        service.wait_until_idle()
    assert "slices may be missing" in read_content_items(*archive.find(REPORT))["Comment"][0]


def test_series_waits_for_a_refused_slice(start_service, spool, archive, shared, xray_image):
    refused, *others = slices = make_ct_series(shared)
    with start_service(spool_limit_bytes=1) as service:
        assert send_instances(service.port, refused) == [0xA700]
    with start_service(quiet_period_s=0.001) as service:
        send_instances(service.port, *others)
        # The series would be due before this image, if it did not wait for the refused slice.
        send_instances(service.port, make_radiograph(xray_image))
        wait_until(
            lambda: (
                service.get_metric("pacs_inputs_total", "reported")
                and not list_spool_entries(spool, "outbox")
            )
        )
        assert len(list_spool_entries(spool, "waiting")) == len(archive.find(REPORT)) == 1
        send_instances(service.port, refused)
        service.wait_until_idle()
    _, report = archive.find(REPORT)
    assert (get_evidence_uids(report), report.CompletionFlag) == (get_uids(slices), "COMPLETE")


def test_spool_rejects_foreign_directory_and_second_process(start_service, tmp_path):
    (tmp_path / "incoming").mkdir()
    with (
        pytest.raises(PacsError, match="holds other files"),
        start_service(spool_directory=tmp_path),
    ):
        pass
    with start_service(), pytest.raises(PacsError, match="Another listener"), start_service():
        pass


def test_allow_list_rejects_other_scus(start_service, xray_image):
    image = make_radiograph(xray_image, ViewPosition="LL")
    with start_service(
        allow_list=(AllowedScu.parse("A@127.0.0.0/8"), AllowedScu.parse("B@192.0.2.1"))
    ) as service:
        assert send_instances(service.port, image, calling_ae_title="A") == [0]
        assert request_association(service.port, [image], calling_ae_title="B").is_rejected
        assert request_association(service.port, [image], calling_ae_title="C").is_rejected
        assert service.get_metric("pacs_rejected_associations_total") == 2


def test_tls_covers_both_directions(start_service, spool, xray_image, tmp_path):
    certificate, untrusted = (
        create_self_signed_certificate(tmp_path, "site"),
        create_self_signed_certificate(tmp_path, "untrusted"),
    )
    tls, image = TlsContexts.load(*certificate, ca=certificate[0]), make_radiograph(xray_image)
    with (
        start_archive(tls=tls.scp) as secure,
        start_service(tls=tls, send_to=secure.port) as service,
        # A peer that never starts its handshake must not block others.
        socket.create_connection(("127.0.0.1", service.port)),
    ):
        assert send_instances(service.port, image) == [None]
        for context in (
            ssl.create_default_context(cafile=certificate[0]),
            TlsContexts.load(*untrusted, ca=certificate[0]).scu,
        ):
            assert send_instances(service.port, image, tls_args=(context, "127.0.0.1")) == [None]
        assert send_instances(service.port, image, tls_args=(tls.scu, "127.0.0.1")) == [0]
        service.wait_until_idle()
    assert len(secure.stored) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--send-to"),
        (["--send-to", "A@127.0.0.1:1", "--host", "0.0.0.0", "--allow", " , "], "--allow"),
        (["--send-to", "A@127.0.0.1:1", "--tls-ca", "ca.pem"], "needs --tls-cert"),
        (["--send-to", "A@127.0.0.1:1", "--tls-cert", __file__], "cannot load the TLS files"),
    ],
)
def test_command_rejects_unsafe_or_incomplete_options(arguments, message, spool):
    with pytest.raises(CommandError, match=message):
        build_app()(["pacs", "--embedded", "--spool", str(spool), *arguments])


def test_settings_require_an_allow_list_beyond_loopback(start_service):
    with pytest.raises(PacsError, match="--allow"), start_service(host="0.0.0.0"):
        pass


def test_address_parsing():
    assert Destination.parse(" MY PACS@[::1]:104") == Destination("MY PACS", "::1", 104)
    assert AllowedScu.parse("A@10.0.0.0/24").matches("A  ", "::ffff:10.0.0.9")
    for text in ("pacs:104", "A@pacs", "A@pacs:0", f"{'A' * 17}@pacs:104", "É@pacs:104"):
        with pytest.raises(PacsError):
            Destination.parse(text)
    with pytest.raises(PacsError, match="no host name"):
        AllowedScu.parse("A@pacs")


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.sampled_from("xy"), min_size=1)))
def test_latest_pixels_of_every_instance_are_reported_and_no_set_twice(arrivals):
    receipt, latest, reported = Receipt(), {}, {}
    for index, checksums in enumerate(arrivals):
        instances = frozenset(checksums)
        receipt.update_checksums(checksums)
        arrival = receipt.classify_arrival(instances)
        if arrival is Arrival.COMPLETE:
            assert instances >= set(latest)
        if arrival is not Arrival.DUPLICATE:
            receipt.reports[str(index)] = instances
            reported |= checksums
        latest |= checksums
        assert reported == latest
        assert receipt.classify_arrival(instances) is Arrival.DUPLICATE
