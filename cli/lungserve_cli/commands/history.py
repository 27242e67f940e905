"""`lungserve history`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

from lungserve_cli.exit_status import CommandError, ExitStatus, exit_on
from lungserve_cli.service_parameters import get_default_history_address

if TYPE_CHECKING:
    from lungserve_gateway.history.store import History

HistoryAddress = Annotated[
    str | None,
    Parameter(
        help="A SQLite file or postgresql://... "
        "Default: LUNGSERVE_HISTORY, else ~/.local/state/lungserve/history.db."
    ),
]
_MAX_LISTED_IDS = 5

run_history = App(name="history", version_flags=())


@run_history.default
def require_subcommand() -> None:
    raise CommandError("history needs a subcommand: export, compact or token.", ExitStatus.USAGE)


@run_history.command(name="export")
def run_export(
    directory: Path, /, *, with_lettering: bool = False, history: HistoryAddress = None
) -> None:
    """Write the confirmed cases as a data set for evaluate and train.

    Args:
        directory: A new directory.
        with_lettering: Also export images that may have burned-in names: ultrasound, screen
            captures, and all inputs but DICOM.
    """
    from lungserve_gateway.history.export import export_cases, select_cases

    with _open_existing_history(history) as store:
        selection = select_cases(store.list_confirmed_cases(), allow_burned_in_text=with_lettering)
        for reason, ids in selection.excluded.items():
            listed = ", ".join(ids[:_MAX_LISTED_IDS]) + ", ..." * (len(ids) > _MAX_LISTED_IDS)
            print(f"Excluded {len(ids)}: {reason} ({listed}).", file=sys.stderr)
        if not (count := len(selection.cases)):
            cause = (
                "every confirmed case was excluded"
                if selection.excluded
                else "no case has a confirmed diagnosis"
            )
            raise CommandError(f"nothing to export: {cause}.", ExitStatus.FAILED)
        manifest = export_cases(store, selection.cases, directory)
    print(f"Wrote {count} {'case' if count == 1 else 'cases'} to {manifest}.")


@run_history.command(name="compact")
def run_compact(*, history: HistoryAddress = None) -> None:
    """Rewrite the tables without the bytes of deleted cases."""
    with _open_existing_history(history) as store:
        store.database.compact()
        print(f"Rewrote {store.database.name}.")


@run_history.command(name="token")
def run_token(*, rotate: bool = False, history: HistoryAddress = None) -> None:
    """Print the token that opens the history on a server with no other credential.

    Args:
        rotate: Replace the token first. A running server accepts the old one until it restarts.
    """
    with _open_existing_history(history) as store:
        print(store.get_access_token(rotate=rotate))


@contextmanager
def _open_existing_history(address: str | None) -> Iterator[History]:
    from lungserve_gateway.history.errors import HistoryError
    from lungserve_gateway.history.store import open_history

    with (
        exit_on(HistoryError, status=ExitStatus.FAILED),
        open_history(address or get_default_history_address(), create=False) as history,
    ):
        yield history
