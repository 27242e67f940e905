"""`lungserve check`."""

import os
from contextlib import ExitStack
from typing import Annotated, Literal

from cyclopts import Parameter

from lungserve_cli.exit_status import CommandError, ExitStatus, exit_on
from lungserve_cli.parameters import ModelRepositoryPath

Device = Literal["gpu", "cpu"]
NoExample = Annotated[
    bool,
    Parameter(
        help="Skip the example radiograph, for an xray model that is meant to refuse adults. "
        "Also LUNGSERVE_EXAMPLE=off."
    ),
]


def run_check(
    *,
    url: str | None = None,
    local: bool = False,
    device: Device | None = None,
    expect: tuple[str, ...] = (),
    model_repository: ModelRepositoryPath = None,
    no_example: NoExample = False,
) -> ExitStatus:
    """Verify the health of a deployment.

    Args:
        url: HOST:PORT, or several separated by commas. Default: LUNGSERVE_URL.
        local: Start a private Triton on this machine.
        device: Fail on any other device; gpu means TensorRT.
        expect: MODEL=VERSION. Fail unless this version is live. Repeatable.
    """
    from lungserve import ServerError
    from lungserve.engines.triton.connection import split_urls
    from lungserve.repository.model_repository import ModelRepository, RepositoryError
    from lungserve_cli.engines import start_private_triton
    from lungserve_deploy.health_check import check_server

    expected_versions = parse_versions("--expect", expect)
    urls = split_urls(url or os.environ.get("LUNGSERVE_URL", ""))
    if (url and local) or not (urls or local):
        raise CommandError("name the server with --url, or pass --local.", ExitStatus.USAGE)
    status = ExitStatus.OK
    with (
        exit_on(ValueError, RepositoryError, status=ExitStatus.USAGE),
        exit_on(ServerError, status=ExitStatus.NO_SERVER),
        ExitStack() as stack,
    ):
        if local:
            urls = [stack.enter_context(start_private_triton(model_repository)).url]
        for address in urls:
            for result in check_server(
                address,
                ModelRepository(model_repository),
                device=device,
                expected_versions=expected_versions,
                check_example=is_example_enabled(no_example),
                use_credentials=not local,
            ):
                print(result, flush=True)
                status = status if result.passed else ExitStatus.FAILED
    return status


def is_example_enabled(no_example: bool) -> bool:
    return not no_example and os.environ.get("LUNGSERVE_EXAMPLE") != "off"


def parse_versions(option: str, pairs: tuple[str, ...]) -> dict[str, int]:
    versions = {}
    for pair in pairs:
        model, _, version = pair.partition("=")
        if not version.isdecimal() or not int(version):
            raise CommandError(f"{option} takes the form xray=2, not {pair}.", ExitStatus.USAGE)
        versions[model] = int(version)
    return versions
