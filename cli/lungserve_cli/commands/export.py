"""`lungserve export`."""

import shlex
from pathlib import Path

from lungserve_cli.exit_status import ExitStatus, exit_on
from lungserve_cli.training_options import Version
from lungserve_training.errors import TrainingError


def run_export(
    run: Path, /, *, model_repository: Path = Path("model_repository"), version: Version = None
) -> None:
    """Add a trained model to a model repository.

    Args:
        run: The directory that `lungserve train` wrote.
        model_repository: The directory of the models.
        version: The new version's number. Default: the next free one.
    """
    from lungserve.model_card import ROUTER
    from lungserve.repository.model_repository import RepositoryError
    from lungserve_export.exporter import export_run
    from lungserve_training.fitting.card_builder import format_quality
    from lungserve_training.fitting.run_directory import RunDirectory

    with exit_on(TrainingError, RepositoryError, OSError, status=ExitStatus.FAILED):
        directory, card = export_run(RunDirectory(run), model_repository, version)
    print(format_quality(card))
    print(f"Wrote {directory}.")
    print(f"Next: lungserve serve --model-repository {shlex.quote(str(model_repository))}")
    if not (model_repository / ROUTER).exists():
        print("That repository has no router, so pass --modality to `lungserve predict`.")
