"""The release that a node serves, recorded in a volume that outlives the containers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Final

from pydantic import BaseModel, ConfigDict, Field

from lungserve.repository.triton_config import Device
from lungserve.utils.atomic_io import write_file_atomically

SUCCESS_REPLY: Final = "done"


class Release(BaseModel):
    """A complete, immutable Triton repository in the store. A rollout creates another."""

    model_config = ConfigDict(frozen=True)

    name: str = Field(pattern="^[0-9a-f]+$")
    device: Device
    # By model, ascending. The last version answers unless a client pins another.
    versions: dict[str, list[int]]

    @property
    def live_versions(self) -> dict[str, int]:
        return {model: versions[-1] for model, versions in self.versions.items()}

    def __str__(self) -> str:
        models = ", ".join(f"{model} {version}" for model, version in self.live_versions.items())
        return f"{models} on the {self.device.upper()}"


class SwitchRequest(BaseModel):
    """Asks a running node to serve `release`. The reply is `SUCCESS_REPLY` or an error message."""

    release: Release
    try_example: bool = False


@dataclass(frozen=True, slots=True)
class Volumes:
    """The `store` and `state` volumes in `root`. The serving container cannot write to `store`."""

    root: Path

    @property
    def store(self) -> Path:
        return self.root / "store"

    @property
    def releases(self) -> Path:
        return self.store / "releases"

    @property
    def control_socket(self) -> Path:
        return self.root / "state" / "control.sock"

    @property
    def state_file(self) -> Path:
        return self.root / "state" / "serving.json"

    def read_live_release(self) -> Release | None:
        path = self.state_file
        return Release.model_validate_json(path.read_bytes()) if path.exists() else None

    def write_live_release(self, release: Release) -> None:
        write_file_atomically(self.state_file, release.model_dump_json() + "\n")
