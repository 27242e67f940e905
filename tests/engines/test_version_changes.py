"""A client on Triton, while the served version changes."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from lungserve import Client
from lungserve.repository.model_repository import ModelRepository
from lungserve.repository.writer import add_version, refresh_repository
from lungserve_deploy.local.server import LocalTriton
from support.proxy import start_proxy
from support.repositories import RELEASE_0_3_REPOSITORY


@pytest.fixture
def repository(tmp_path):
    return shutil.copytree(RELEASE_0_3_REPOSITORY, tmp_path / "models")


def copy_newest_version(source, target, version=None, **card_changes):
    models = ModelRepository(source)
    newest = models.list_versions("xray")[-1]
    card = models.read_card("xray", newest).model_copy(update=card_changes)
    add_version(target, card, models.read_graph("xray", newest), version)


def get_xray_requests(proxy):
    return [request for request in proxy.requests if request.model_name == "xray"]


def test_new_version_is_used_with_its_own_card_after_a_restart(repository, xray_image):
    def predict(client):
        prediction = client.predict(xray_image, modality="xray")
        return prediction.model.version, list(prediction.probabilities)

    classes = ["normal", "pneumonia", "covid"]
    with ThreadPoolExecutor() as executor:
        with LocalTriton(repository) as old:
            client = Client(old.url, timeout_s=120)
            assert predict(client) == ("2", classes)
        call_during_outage = executor.submit(predict, client)
        copy_newest_version(repository, repository, classes=tuple(reversed(classes)))
        with LocalTriton(repository, grpc_port=old.grpc_port), client:
            assert call_during_outage.result() == ("3", classes[::-1])
            assert predict(client.pinned("xray", 2)) == ("2", classes)


def test_new_input_size_is_used_despite_cached_metadata(repository, xray_image, monkeypatch):
    monkeypatch.setattr("lungserve.engines.triton.replica._METADATA_TTL_S", 600)
    with LocalTriton(repository) as old:
        client = Client(old.url)
        assert client.card("xray").preprocessing.size == 32
    copy_newest_version(None, repository)
    with LocalTriton(repository, grpc_port=old.grpc_port), client:
        assert client.predict(xray_image, modality="xray").model.version == "3"


def test_replicas_with_different_input_sizes_both_answer(triton, repository, xray_image):
    with LocalTriton(repository) as other, Client([triton.url, other.url]) as client:
        predictions = [client.predict(xray_image, modality="xray") for _ in range(4)]
    assert len({prediction.card.preprocessing.size for prediction in predictions}) == 2


def test_clip_is_answered_by_replicas_whose_cards_differ(repository, tmp_path, xray_image):
    edited = shutil.copytree(repository, tmp_path / "edited")
    card = (
        ModelRepository(edited).read_card("xray", 2).model_copy(update={"intended_use": "Edited"})
    )
    (edited / "xray" / "2" / "card.json").write_text(card.model_dump_json())
    refresh_repository(edited)
    with (
        LocalTriton(repository) as first,
        LocalTriton(edited) as second,
        Client([first.url, second.url]) as client,
    ):
        assert client.card("xray") != client.card("xray")
        assert len(client.raw_probabilities("xray", [xray_image] * 12)) == 12


def test_call_is_retried_if_the_card_of_the_answering_version_is_missing(
    triton, xray_image, tmp_path
):
    """Behind one load balancer, the new server answers and the old one is asked for the card."""
    old_version = ModelRepository().list_versions("xray")[-1]
    copy_newest_version(None, tmp_path, old_version + 1)

    def route(method):
        is_xray_call = method == "ModelInfer" and proxy.requests[-1].model_name == "xray"
        return new.url if is_xray_call and len(get_xray_requests(proxy)) == 1 else None

    with (
        LocalTriton(tmp_path) as new,
        start_proxy(triton.url, route=route) as proxy,
        Client(proxy.url) as client,
    ):
        assert client.predict(xray_image, modality="xray").model.version == str(old_version)
    assert len(get_xray_requests(proxy)) == 2


def test_clip_starts_again_if_its_version_is_unloaded(triton, xray_image):
    def fail_second_request(context):
        if proxy.requests[-1].model_name == "xray" and len(get_xray_requests(proxy)) == 2:
            context.abort(grpc.StatusCode.NOT_FOUND, "Request for unknown model")

    with (
        start_proxy(triton.url, before_infer=fail_second_request) as proxy,
        Client(proxy.url) as client,
    ):
        assert client.predict(np.stack([xray_image] * 12), modality="xray").frames == 12
    assert [request.inputs[0].shape[0] for request in get_xray_requests(proxy)] == [8, 4, 8, 4]
