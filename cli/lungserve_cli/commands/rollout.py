"""`lungserve rollout`."""

from pathlib import Path
from typing import Annotated

from lungserve_cli.commands.check import NoExample, is_example_enabled
from lungserve_cli.commands.stack import DEFAULT_VOLUMES, log_and_exit_on_errors
from lungserve_cli.parameters import ModelRepositoryPath, build_integer_range


def run_rollout(
    model: str,
    version: Annotated[int, build_integer_range(1)],
    /,
    *,
    model_repository: ModelRepositoryPath = None,
    no_example: NoExample = False,
    volumes: Path = DEFAULT_VOLUMES,
) -> None:
    """Switch the stack to another model version, without losing a request.

    Args:
        model: The model's name, such as xray.
        version: The version to serve.
        volumes: The directory that holds store/ and state/.
    """
    from lungserve.repository.model_repository import ModelRepository
    from lungserve_deploy.stack.rollout import roll_out_version
    from lungserve_deploy.stack.state import Volumes

    repository, try_example = ModelRepository(model_repository), is_example_enabled(no_example)
    with log_and_exit_on_errors():
        release = roll_out_version(
            Volumes(volumes), repository, model, version, try_example=try_example
        )
    print(f"The node serves {release}.")
