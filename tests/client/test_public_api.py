import inspect

import pytest

import lungserve
from lungserve import AsyncClient, Client

METHOD_NAMES = [name for name in dir(Client) if not name.startswith("_")]


def test_public_names():
    assert " ".join(lungserve.__all__) == (
        "AsyncClient Card Client DeadlineError Failure Found FrameScore InputError LungserveError "
        "ModelVersion NotApplicableError OverloadedError Prediction Series ServerError "
        "TooLargeError UnauthorizedError UnavailableError UnreadableError find_inputs"
    )


def test_async_client_has_the_same_methods():
    assert [name for name in dir(AsyncClient) if not name.startswith("_")] == METHOD_NAMES


@pytest.mark.parametrize("name", ["__init__", *METHOD_NAMES])
def test_async_client_has_the_same_parameters(name):
    def get_parameters(client_class):
        parameters = inspect.signature(getattr(client_class, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    assert get_parameters(AsyncClient) == get_parameters(Client)
