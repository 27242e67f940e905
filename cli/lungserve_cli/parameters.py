"""Parameter types and option groups that several commands share."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, Token
from cyclopts.validators import Number

from lungserve_cli.exit_status import CommandError, ExitStatus


def build_parser(parse: Callable[[str], object], metavar: str) -> Parameter:
    """Return a parameter that takes one token, whatever its type, and converts it with `parse`."""

    def convert_token(_: type, tokens: Sequence[Token]) -> object:
        token = tokens[-1]
        try:
            return parse(token.value)
        except ValueError as error:
            name = token.keyword or metavar
            raise ValueError(f"Invalid value {token.value!r} for {name}: {error}") from error

    return Parameter(converter=convert_token, n_tokens=1, accepts_keys=False, metavar=metavar)


def build_range(low: int, high: float = math.inf) -> Parameter:
    return Parameter(validator=Number(gte=low, lte=high))


def build_integer_range(low: int, high: float = math.inf) -> Parameter:
    """Return a parameter for a bounded integer. Cyclopts' own converter would round 2.6 to 3."""
    return Parameter.combine(build_parser(_parse_integer, "N"), build_range(low, high))


def _parse_integer(text: str) -> int:
    if not text.strip().removeprefix("-").isdecimal():
        raise ValueError("expected an integer")
    return int(text)


# Repeats `lungserve.model_card.Modality`, as importing the client would slow down `--help`.
Modality = Literal["xray", "ct", "ultrasound"]
Port = Annotated[int, build_integer_range(0, 65535)]
Seconds = Annotated[float, Parameter(validator=Number(gt=0, lt=math.inf))]
ModelRepositoryPath = Annotated[
    Path | None, Parameter(help="The directory of the models. Default: the shipped models.")
]
type EngineKind = Literal["remote", "local", "embedded"]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TritonOptions:
    """Selects a running Triton, or a private one."""

    url: Annotated[
        str | None, Parameter(help="HOST:PORT of a running Triton. Default: LUNGSERVE_URL.")
    ] = None
    local: Annotated[bool, Parameter(help="Start a private Triton on this machine.")] = False
    model_repository: ModelRepositoryPath = None

    @property
    def address(self) -> str | None:
        """The address of the running server to use, or None if the options select none."""
        if self.local or self.model_repository:
            return None
        return self.url or os.environ.get("LUNGSERVE_URL") or None

    def __post_init__(self) -> None:
        if self.url and (self.local or self.model_repository):
            other = "--local" if self.local else "--model-repository"
            raise CommandError(f"give --url or {other}, not both.", ExitStatus.USAGE)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EngineOptions(TritonOptions):
    """Selects a running Triton, a private one, or the embedded engine."""

    embedded: Annotated[bool, Parameter(help="Run the models in this process.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embedded and (self.url or self.local):
            other = "--local" if self.local else "--url"
            raise CommandError(f"give --embedded or {other}, not both.", ExitStatus.USAGE)

    def select_engine(self, *, is_service: bool = False) -> EngineKind:
        """Without an option, a command uses the embedded engine, and a service refuses to start."""
        if self.embedded:
            return "embedded"
        if self.address:
            return "remote"
        if self.local or (is_service and self.model_repository):
            return "local"
        if is_service:
            raise CommandError(
                "name the server with --url or LUNGSERVE_URL, or pass --local to start a private "
                "one, or --embedded to run the models in this process.",
                ExitStatus.USAGE,
            )
        return "embedded"
