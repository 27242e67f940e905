"""`lungserve pacs`."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from lungserve_cli.exit_status import ExitStatus, exit_on
from lungserve_cli.parameters import EngineOptions, Port, Seconds, build_integer_range
from lungserve_cli.service_parameters import HistoryOptions, get_state_directory, read_variable

# A job's deadline is minutes, but an outage should free its thread and be logged sooner.
_RETRY_S = 30


def run_pacs(
    *,
    send_to: str | None = None,
    host: str = "127.0.0.1",
    port: Port = 11112,
    ae_title: str | None = None,
    allow: list[str] | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    tls_ca: Path | None = None,
    spool: Path | None = None,
    spool_mb: Annotated[int, build_integer_range(1, 2**30)] = 10_000,
    quiet_period: Seconds = 10,
    operating_point: Literal["cautious", "screening"] = "cautious",
    only: Literal["report", "capture"] | None = None,
    metrics_port: Port | None = None,
    history: HistoryOptions = HistoryOptions(),
    engine: EngineOptions = EngineOptions(),
) -> None:
    """Receive studies from a PACS, and send results back. It needs --url, --local or --embedded.

    --send-to, --allow, --ae-title and the TLS files default to LUNGSERVE_PACS_SEND_TO and so on.

    Args:
        send_to: AE@HOST:PORT of the SCP that receives the results. Required.
        host: The address to listen on. Beyond loopback, --allow is required.
        port: 0 picks a free port.
        ae_title: The AE title of this node. Default: LUNGSERVE.
        allow: AE[@NETWORK] of an SCU that may send. Repeat it, or use commas.
        tls_cert: The PEM certificate of this node. Enables TLS in both directions.
        tls_key: Its key, if that is in another file.
        tls_ca: The CA of the peers. Calling SCUs then need a certificate.
        spool: The directory of the queue. Default: ~/.local/state/lungserve/spool.
        spool_mb: The size limit of the spool.
        quiet_period: Seconds to wait for more slices of a series.
        operating_point: cautious abstains on uncertain cases; screening always decides.
        only: Send one kind of object, for a PACS that does not accept both.
        metrics_port: Serve /metrics on this port of --host.
    """
    from lungserve.utils.logging import configure_logging
    from lungserve_cli.engines import open_client_factory
    from lungserve_cli.services import open_selected_history
    from lungserve_gateway.outputs.dicom_writer import OBJECT_KINDS
    from lungserve_gateway.pacs import settings as config
    from lungserve_gateway.pacs.service import start_pacs_service

    with exit_on(config.PacsError, ValueError, status=ExitStatus.USAGE):
        configure_logging()
        settings = config.PacsSettings(
            destination=config.Destination.parse(
                send_to or read_variable("LUNGSERVE_PACS_SEND_TO")
            ),
            ae_title=config.parse_ae_title(
                ae_title or read_variable("LUNGSERVE_PACS_AE_TITLE") or "LUNGSERVE"
            ),
            host=host,
            port=port,
            allow_list=config.parse_allow_list(allow or [read_variable("LUNGSERVE_PACS_ALLOW")]),
            tls=config.TlsContexts.load(
                tls_cert or read_variable("LUNGSERVE_PACS_TLS_CERT"),
                tls_key or read_variable("LUNGSERVE_PACS_TLS_KEY"),
                tls_ca or read_variable("LUNGSERVE_PACS_TLS_CA"),
            ),
            spool_directory=spool or get_state_directory() / "spool",
            spool_limit_bytes=spool_mb * 10**6,
            quiet_period_s=quiet_period,
            operating_point=operating_point,
            object_kinds=(only,) if only else OBJECT_KINDS,
            metrics_port=metrics_port,
        )
    with (
        suppress(KeyboardInterrupt),
        exit_on(config.PacsError, status=ExitStatus.FAILED),
        open_client_factory(engine, is_service=True, retry_s=_RETRY_S) as create_client,
        create_client() as client,
        open_selected_history(history, may_be_down=True) as store,
        start_pacs_service(settings, client, store) as ports,
    ):
        metrics = f" Metrics: http://{host}:{ports.metrics}/metrics." if ports.metrics else ""
        print(
            f"Listening as {settings.ae_title}@{host}:{ports.dicom}"
            f"{' with TLS' if settings.tls else ''}. Results go to {settings.destination}."
            f"{metrics} Stop it with Ctrl-C.",
            flush=True,
        )
        threading.Event().wait()
