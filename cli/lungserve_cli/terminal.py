"""Progress on standard error, leaving standard output to the results."""

import sys

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def create_progress_bar() -> Progress:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        # Rich prints above the bar by sending output to its own stream, which a pipe must not get.
        redirect_stdout=sys.stdout.isatty(),
    )
