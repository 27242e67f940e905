"""`lungserve evaluate`."""

from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from lungserve_cli.exit_status import CommandError, ExitStatus, exit_on
from lungserve_cli.parameters import EngineOptions, Modality
from lungserve_cli.training_options import DatasetOptions, Version
from lungserve_training.errors import TrainingError

if TYPE_CHECKING:
    from lungserve import Client
    from lungserve_training.evaluation.scoring import PinnedModel


def run_evaluate(
    model: Modality,
    /,
    *,
    dataset: DatasetOptions,
    split: Literal["train", "val", "test", "all"] | None = None,
    skip_unknown: bool = False,
    operating_point: str = "cautious",
    version: Version = None,
    against: Version = None,
    against_url: str | None = None,
    tolerance: tuple[str, ...] = (),
    out: Path | None = None,
    details: bool = False,
    engine: EngineOptions = EngineOptions(),
) -> None:
    """Score a model on labelled images, and audit it. Without an address, it runs in this process.

    Args:
        model: The model to score.
        split: Default: test, else val, else all.
        skip_unknown: Skip rows whose label is not a class of the model.
        operating_point: The operating point that gives the labels.
        version: The version to score. Default: the live one.
        against: Fail if the model is worse than this version.
        against_url: HOST:PORT of the server of that version, if it is another one.
        tolerance: [CHECK=]FRACTION: the regression that --against accepts. Default: 0.01.
        out: The output directory. Default: reports/MODEL-TIME.
        details: Include patient IDs and file paths in the report.
    """
    from lungserve import ServerError
    from lungserve.utils.logging import suppress_patient_data
    from lungserve_cli.engines import open_client
    from lungserve_cli.terminal import create_progress_bar
    from lungserve_training.evaluation.evaluator import EvaluationConfig, evaluate_model
    from lungserve_training.evaluation.regression_check import parse_tolerances
    from lungserve_training.evaluation.report.writer import format_summary, write_report
    from lungserve_training.evaluation.selection import select_split

    suppress_patient_data()
    if (tolerance or against_url) and not against:
        raise CommandError("--tolerance and --against-url need --against.", ExitStatus.USAGE)
    out = out or Path("reports", f"{model}-{datetime.now():%Y%m%d-%H%M%S}")
    # Status 1 is reserved for the verdict, so that scripts can tell it from an invalid request.
    with exit_on(TrainingError, OSError, ValueError, status=ExitStatus.USAGE):
        config = EvaluationConfig(
            operating_point, skip_unknown, details, parse_tolerances(tolerance)
        )
        labels = dataset.parse_labels()
        selection = select_split(dataset.data, model, split, dataset.patient_pattern, labels)
        with exit_on(ServerError, status=ExitStatus.NO_SERVER), ExitStack() as stack:
            client = stack.enter_context(open_client(engine))
            new, old = _find_model(client, engine, model, version), None
            if against_url:
                engine = EngineOptions(url=against_url)
                client = stack.enter_context(open_client(engine))
            if against:
                hint = "" if against_url else " If another server has it, pass --against-url."
                old = _find_model(client, engine, model, against, hint)
            # Fail before scoring if the directory cannot be created.
            out.mkdir(parents=True, exist_ok=True)
            with create_progress_bar() as progress:
                report = evaluate_model(selection, new, old, config, progress)
        write_report(report, out)
    print(f"{format_summary(report)}\n\nWrote {out / 'report.html'} and report.json.")
    if reason := report.get_failure_reason():
        raise CommandError(reason, ExitStatus.FAILED)


def _find_model(
    client: Client, engine: EngineOptions, modality: Modality, version: int | None, hint: str = ""
) -> PinnedModel:
    from lungserve_training.evaluation.scoring import PinnedModel

    if found := PinnedModel.find(client, modality, version):
        return found
    name = f"version {version} of {modality}" if version else f"model {modality}"
    message = {
        "remote": f"the server at {engine.address} does not serve {name}.{hint}",
        "local": f"the private Triton does not serve {name}. Without --local, any version loads.",
        "embedded": f"{engine.model_repository or 'the shipped repository'} has no {name}.",
    }[engine.select_engine()]
    raise CommandError(message, ExitStatus.USAGE)
