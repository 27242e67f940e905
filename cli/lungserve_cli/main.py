"""The entry point: runs one command, and turns its errors into an exit status."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

from lungserve_cli.app import COMMANDS, build_app
from lungserve_cli.exit_status import CommandError, ExitStatus, require_extra

# The libraries' own log lines would bury ours. Users can still set these variables themselves.
_QUIET = {"GRPC_VERBOSITY": "NONE", "OPENCV_LOG_LEVEL": "SILENT", "TF_CPP_MIN_LOG_LEVEL": "3"}
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False"}


def main(argv: Sequence[str] | None = None) -> int:
    tokens = list(sys.argv[1:] if argv is None else argv)
    os.environ.update(_QUIET | dict(os.environ) | _NO_TELEMETRY)
    _install_signal_handlers()
    # The interpreter's last garbage collection would only delay the exit.
    atexit.register(gc.freeze)
    try:
        return _run_command(tokens)
    except CommandError as error:
        print(f"lungserve: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return ExitStatus.INTERRUPTED
    except BrokenPipeError:
        # The reader has exited, as `head` does. Python would flush into the pipe again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitStatus.PIPE_CLOSED


def _run_command(tokens: list[str]) -> int:
    if not tokens:
        build_app().help_print([])
        return ExitStatus.USAGE
    command = COMMANDS.get(tokens[0])
    with require_extra(command.extra if command else "embedded", ExitStatus.USAGE):
        return int(build_app()(tokens) or ExitStatus.OK)


def _install_signal_handlers() -> None:
    # A shell starts background jobs with SIGINT ignored, yet scripts stop servers with it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in ("SIGTERM", "SIGHUP"):
        # Exit as on Ctrl-C, with cleanup. Windows has no SIGHUP, and nohup ignores it.
        if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
