"""`lungserve demo`."""

from pathlib import Path

from lungserve_cli.exit_status import ExitStatus, exit_on
from lungserve_cli.parameters import EngineOptions, Port
from lungserve_cli.service_parameters import HistoryOptions, HttpOptions

_SHUTDOWN_TIMEOUT_S = 5


def run_demo(
    *,
    port: Port = 7860,
    examples: Path | None = None,
    http: HttpOptions = HttpOptions(),
    history: HistoryOptions = HistoryOptions(),
    engine: EngineOptions = EngineOptions(),
) -> None:
    """Serve the web UI and the HTTP API. Without an address, the models run in this process.

    Args:
        port: 0 picks a free port.
        examples: Offer the inputs in this directory to every user.
    """
    from lungserve import ServerError
    from lungserve_cli.services import open_http_service
    from lungserve_demo.app import build_demo_app
    from lungserve_demo.examples import find_examples
    from lungserve_gateway.http.server import run_server

    with exit_on(ValueError, status=ExitStatus.USAGE):
        found_examples = find_examples(examples)
    with open_http_service(http, port, history, engine, is_service=False) as service:
        with exit_on(ServerError, status=ExitStatus.NO_SERVER):
            app = build_demo_app(service.settings, found_examples)
        url = service.sign_in_url or service.url
        print(f"Open {url} and drop an image on the page. Stop it with Ctrl-C.", flush=True)
        run_server(lambda: app, service.listener, workers=1, grace_s=_SHUTDOWN_TIMEOUT_S)
