"""The table of commands. A command's module is imported only when it is used."""

from typing import Any, NamedTuple

from cyclopts import App, Parameter


class Command(NamedTuple):
    summary: str
    # The extra to install if one of the command's libraries is missing.
    extra: str
    has_subcommands: bool = False


# Command NAME is `run_NAME` in `commands/NAME.py`: a typed function, or an `App` of subcommands.
COMMANDS = {
    "predict": Command("Classify files and directories.", "embedded"),
    "serve": Command("Run Triton on this machine, on loopback.", "serve"),
    "demo": Command("Open a web page for trying the models.", "demo"),
    "gateway": Command("Serve the HTTP API.", "gateway"),
    "pacs": Command("Receive studies from a PACS, and send results back.", "gateway"),
    "history": Command("Export or maintain the case history.", "gateway", has_subcommands=True),
    "train": Command("Train a model on labelled images.", "export"),
    "tune": Command("Search a recipe's hyperparameters.", "export"),
    "reproduce": Command("Run the experiments of a paper.", "export"),
    "export": Command("Add a trained model to a model repository.", "export"),
    "evaluate": Command("Score a model on labelled images, and audit it.", "export"),
    "refresh": Command("Regenerate a repository's configs and known answers.", "embedded"),
    "check": Command("Verify the health of a deployment.", "deploy"),
    "rollout": Command("Switch the stack to another model version.", "deploy"),
    "stack": Command("Run a part of the Compose stack.", "deploy", has_subcommands=True),
    "loadtest": Command("Run a load test, and check its SLOs.", "loadtest"),
    "benchmark": Command("Measure speed against the papers and other servers.", "benchmark"),
}


def build_app() -> App:
    app = App(
        name="lungserve",
        help="Classify chest X-rays, CT and lung ultrasound. For research; not a medical device.",
        version=_format_version,
        help_format="plaintext",
        error_formatter=lambda error: f"lungserve: {error}",
        default_parameter=Parameter(negative=(), allow_repeating=True),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for index, (name, command) in enumerate(COMMANDS.items()):
        # `--version` after a command belongs to it, as in `export --version 3`. An imported `App`
        # has its own settings.
        settings: dict[str, Any] = {} if command.has_subcommands else {"version_flags": ()}
        path = f"lungserve_cli.commands.{name}:run_{name}"
        app.command(path, name=name, help=command.summary, sort_key=index, **settings)
    return app


def _format_version() -> str:
    # This import would slow down every other command.
    from importlib.metadata import version

    return f"lungserve {version('lungserve')}"
