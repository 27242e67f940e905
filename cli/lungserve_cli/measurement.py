"""What `loadtest` and `benchmark` share: parameter types, private servers and exit statuses."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from cyclopts import Parameter
from cyclopts.validators import Number

from lungserve_cli.exit_status import ExitStatus, exit_on
from lungserve_cli.parameters import Modality, build_parser, build_range

if TYPE_CHECKING:
    from lungserve_loadtest.launcher import Launcher, PrivateTriton

_POSITIVE = Number(gt=0, lt=math.inf)
_RUN_CLI = "import sys; from lungserve_cli.main import main; sys.exit(main())"


def build_list_parser(parse: Callable[[str], object], metavar: str) -> Parameter:
    return build_parser(
        lambda text: tuple(parse(item.strip()) for item in text.split(",")), f"{metavar},..."
    )


def _parse_fraction(text: str) -> float:
    value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    if not 0 <= value <= 1:
        raise ValueError("expected a fraction from 0 to 1, or a percentage such as 5%")
    return value


def _parse_output_path(text: str) -> Path:
    """Validate the path now, so that a typo does not discard a long run."""
    if (path := Path(text)).is_dir() or not path.parent.is_dir():
        raise ValueError("expected a file in a directory that exists")
    return path


def _parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and int(port) <= 65535):
        raise ValueError("expected [HOST:]PORT, with a port from 0 to 65535")
    return host or "127.0.0.1", int(port)


def _parse_mix(text: str) -> dict[str, float]:
    weights = {}
    for item in text.lower().split(","):
        name, separator, weight = map(str.strip, item.partition("="))
        if name not in get_args(Modality) or name in weights:
            raise ValueError(f"expected each of {', '.join(get_args(Modality))} at most once")
        weights[name] = float(weight) if separator else 1.0
        _POSITIVE(float, weights[name])
    return weights


PositiveNumber = Annotated[float, Parameter(validator=_POSITIVE)]
Fraction = Annotated[float, build_parser(_parse_fraction, "FRACTION")]
OutputPath = Annotated[Path | None, build_parser(_parse_output_path, "FILE")]
Address = Annotated[Any, build_parser(_parse_address, "[HOST:]PORT")]
Mix = Annotated[Any, build_parser(_parse_mix, "MODEL=WEIGHT,...")]
BatchSizes = Annotated[tuple[int, ...], build_list_parser(int, "N"), build_range(1, 1024)]
InstanceCounts = Annotated[tuple[int, ...], build_list_parser(int, "N"), build_range(1, 64)]


@contextmanager
def open_launcher() -> Iterator[Launcher]:
    """Yield the launcher of private servers, and map the block's errors to exit statuses."""
    from lungserve import LungserveError, ServerError
    from lungserve.repository.model_repository import RepositoryError
    from lungserve.utils.logging import suppress_patient_data
    from lungserve_deploy.errors import ServeError
    from lungserve_loadtest.errors import ConfigError, MeasurementError
    from lungserve_loadtest.launcher import Launcher

    suppress_patient_data()
    with (
        exit_on(MeasurementError, LungserveError, OSError, status=ExitStatus.FAILED),
        exit_on(ServeError, ServerError, RepositoryError, status=ExitStatus.NO_SERVER),
        exit_on(ConfigError, status=ExitStatus.USAGE),
    ):
        yield Launcher(_start_triton, [sys.executable, "-P", "-c", _RUN_CLI])


def _start_triton(repository: Path | None, **ports: Any) -> AbstractContextManager[PrivateTriton]:
    from lungserve_cli.engines import start_private_triton

    if not ports:
        return start_private_triton(repository)
    from lungserve_deploy.local.server import LocalTriton

    return LocalTriton(repository, **ports)
