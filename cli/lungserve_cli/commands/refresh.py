"""`lungserve refresh`."""

from pathlib import Path

from lungserve_cli.exit_status import ExitStatus, exit_on


def run_refresh(*, model_repository: Path = Path("model_repository")) -> None:
    """Regenerate a repository's Triton configs and known answers from its graphs and cards.

    Args:
        model_repository: The directory of the models.
    """
    from lungserve.repository.model_repository import RepositoryError
    from lungserve.repository.writer import refresh_repository

    with exit_on(RepositoryError, OSError, status=ExitStatus.FAILED):
        refresh_repository(model_repository)
    print(f"Refreshed {model_repository}.")
