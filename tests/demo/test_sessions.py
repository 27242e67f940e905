import asyncio
from dataclasses import replace

import pytest

from lungserve import Client
from lungserve_demo.rendering import render_template
from lungserve_demo.sessions import MAX_RETAINED_FRAMES, Session, SessionStore


@pytest.fixture(scope="module")
def prediction(xray_image):
    with Client.embedded() as client:
        return client.predict(xray_image, heatmap=True)


def test_session_expires_after_its_ttl():
    async def add_and_wait():
        store, session = SessionStore(ttl_s=0), Session()
        store.add(session)
        assert store.get(session.key) is session
        await asyncio.sleep(0.01)
        assert store.get(session.key) is None

    asyncio.run(add_and_wait())


def test_memory_is_bounded_per_session_and_in_total(prediction):
    async def fill_store():
        store, sessions = SessionStore(), [Session() for _ in range(5)]
        for session in sessions:
            for _ in range(MAX_RETAINED_FRAMES + 1):
                session.add_result(prediction)
            store.add(session)
        assert [store.get(session.key) for session in sessions] == [None, *sessions[1:]]
        return sessions[-1]

    session = asyncio.run(fill_store())
    assert session.results[-1].probabilities == prediction.probabilities
    for result, expected in zip(
        session.results[-2:], ("<img", "Drop this file alone"), strict=True
    ):
        assert expected in render_template("views", session=session, prediction=result, index=0)


def test_stage_renders_for_a_card_without_curves(prediction):
    card = prediction.card.model_copy(update={"curves": {}})
    html = render_template("stage", prediction=replace(prediction, card=card), stage=card.stages[0])
    assert "records no sensitivity" in html
