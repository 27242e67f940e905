import pytest

from lungserve import Client
from support.images import encode_image


@pytest.fixture(scope="session")
def png(xray_image):
    return encode_image(xray_image, "PNG")


@pytest.fixture(scope="module")
def embedded_client():
    with Client.embedded() as client:
        yield client
