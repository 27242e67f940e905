"""Selects versions, stages them as a release, and has it verified before it is served."""

import logging
import socket
from collections.abc import Mapping, Sequence

from filelock import FileLock

from lungserve.repository.model_repository import ModelRepository
from lungserve.repository.triton_config import Device
from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack.replica import Replica, reserve_ports
from lungserve_deploy.stack.state import SUCCESS_REPLY, Release, SwitchRequest, Volumes
from lungserve_deploy.stack.store import Store

logger = logging.getLogger(__name__)


def prepare_release(
    volumes: Volumes,
    repository: ModelRepository,
    device: Device,
    pinned: Mapping[str, int],
    *,
    try_example: bool,
) -> Release:
    """Deploy the `pinned` versions, else those served last, else the newest of a new model."""
    with _lock_store(volumes):
        previous, available = volumes.read_live_release(), repository.list_all_versions()
        known = available | (previous.versions if previous else {})
        versions = {
            name: _select_loaded_versions(pinned.get(name) or known[name][-1], known.get(name, []))
            for name in {*available, *pinned}
        }
        for name, (*_, newest) in (known | available).items():
            if name not in versions:
                logger.warning("%s is no longer in the repository, and will not be served.", name)
            elif newest > (live := versions[name][-1]):
                logger.info("%s stays at %d; a rollout would serve %d.", name, live, newest)
        return _deploy_versions(volumes, repository, versions, device, try_example)


def roll_out_version(
    volumes: Volumes, repository: ModelRepository, model: str, version: int, *, try_example: bool
) -> Release:
    """Change the live version of one model. On any failure, the previous release stays live."""
    if not volumes.read_live_release():
        raise ServeError(
            "No stack has run here. Start one with `docker compose up -d`, and then, on its node, "
            "run `docker compose run --rm rollout MODEL VERSION`."
        )
    with _lock_store(volumes):
        previous = volumes.read_live_release()
        assert previous
        loaded = _select_loaded_versions(version, previous.versions.get(model, []))
        versions = previous.versions | {model: loaded}
        try:
            return _deploy_versions(volumes, repository, versions, previous.device, try_example)
        except (ServeError, OSError) as error:
            recorded = volumes.read_live_release()
            raise ServeError(f"{error}\nThe recorded release is {recorded}.") from error


def _select_loaded_versions(version: int, loaded: Sequence[int]) -> list[int]:
    """The preceding version stays loaded, for clients that pin it."""
    return [*[older for older in loaded if older < version][-1:], version]


def _deploy_versions(
    volumes: Volumes,
    repository: ModelRepository,
    versions: Mapping[str, Sequence[int]],
    device: Device,
    try_example: bool,
) -> Release:
    store = Store(volumes, repository)
    existing_names = [directory.name for directory in volumes.releases.iterdir()]
    release = store.stage_release(versions, device)
    request = SwitchRequest(release=release, try_example=try_example and "xray" in versions)
    logger.info("Checking %s.", release)
    try:
        if not _send_to_node(volumes, request):
            # The release is verified here, and served from the node's next start.
            with reserve_ports() as ports:
                Replica(volumes, request, ports).kill()
            volumes.write_live_release(release)
            # A node that started during the verification has read the previous release.
            _send_to_node(volumes, request)
    except ServeError, OSError:
        # An existing release may hold the only copy of a version.
        if release.name not in existing_names and release != volumes.read_live_release():
            store.discard_release(release)
        raise
    return release


def _send_to_node(volumes: Volumes, request: SwitchRequest) -> bool:
    """Return False if no node is running. Raise `ServeError` if the node does not switch."""
    with socket.socket(socket.AF_UNIX) as control:
        try:
            control.connect(str(volumes.control_socket))
        except FileNotFoundError, ConnectionRefusedError:
            return False
        control.sendall(f"{request.model_dump_json()}\n".encode())
        if (reply := control.makefile().read()) != SUCCESS_REPLY:
            raise ServeError(reply or "The node stopped before it replied.")
    return True


def _lock_store(volumes: Volumes) -> FileLock:
    return FileLock(volumes.store / "lock")
