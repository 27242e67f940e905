"""`lungserve gateway`."""

import math
from functools import partial
from typing import Annotated

from lungserve_cli.parameters import EngineOptions, Port, build_integer_range
from lungserve_cli.service_parameters import HistoryOptions, HttpOptions


def run_gateway(
    *,
    port: Port = 8080,
    workers: Annotated[int, build_integer_range(1, 256)] = 1,
    http: HttpOptions = HttpOptions(),
    history: HistoryOptions = HistoryOptions(),
    engine: EngineOptions = EngineOptions(),
) -> None:
    """Serve the HTTP API. It needs --url (or LUNGSERVE_URL), --local or --embedded.

    Args:
        port: 0 picks a free port.
        workers: The number of server processes.
    """
    from lungserve_cli.services import open_http_service
    from lungserve_gateway.http.server import build_gateway_app, run_server

    with open_http_service(http, port, history, engine, is_service=True) as service:
        banner = f"The API is at {service.url} with its docs at /docs. Stop it with Ctrl-C."
        if service.sign_in_url:
            banner += f"\nTo open the case history, sign in at {service.sign_in_url}"
        print(banner, flush=True)
        run_server(
            partial(build_gateway_app, service.settings),
            service.listener,
            workers=workers,
            grace_s=math.ceil(http.timeout),
        )
