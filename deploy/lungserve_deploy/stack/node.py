"""The serving container's main process: it supervises nginx and Triton, and switches releases.

They share a container so that Triton can listen on loopback alone, and so that a blue/green
rollout can start replicas and redirect nginx without access to Docker.
"""

import logging
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

from lungserve_deploy.errors import ServeError
from lungserve_deploy.stack.plans import find_gpus
from lungserve_deploy.stack.proxy import Proxy, ProxyConfig
from lungserve_deploy.stack.replica import Replica, reserve_ports
from lungserve_deploy.stack.state import SUCCESS_REPLY, Release, SwitchRequest, Volumes

_POLL_INTERVAL_S = 0.2
_CONTROL_TIMEOUT_S = 2
_RESTART_RETRY_DELAY_S = 60

logger = logging.getLogger(__name__)


def serve_release(
    volumes: Volumes, config: ProxyConfig, replica_count: int, hang_timeout_s: float
) -> NoReturn:
    """Serve the recorded release until interrupted. A `replica_count` of 0 means one per GPU."""
    if not volumes.state_file.exists():
        raise ServeError("No models are staged. Run `lungserve stack plans` first.")
    with ExitStack() as stack:
        # It listens before it reads the state, so a rollout that cannot connect is not missed.
        volumes.control_socket.unlink(missing_ok=True)
        control = stack.enter_context(
            socket.create_server(str(volumes.control_socket), family=socket.AF_UNIX)
        )
        control.settimeout(_POLL_INTERVAL_S)
        release = volumes.read_live_release()
        assert release
        gpu_count = len(find_gpus()) if release.device == "gpu" else 1
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        groups = [
            [stack.enter_context(reserve_ports()) for _ in range(replica_count or gpu_count)]
            for _ in range(2)
        ]
        proxy = Proxy(config, directory, groups, release.device)
        node = Node(volumes, proxy, release, gpu_count, hang_timeout_s)
        stack.callback(node.stop)
        # Closed before the slow shutdown, so that no rollout waits for it.
        stack.callback(control.close)
        node.switch_release(SwitchRequest(release=release))
        proxy.start()
        while True:
            with suppress(TimeoutError):
                node.handle_request(control.accept()[0])
            node.recover()


class Node:
    """Two upstream groups of replicas, of which one serves and the other is idle."""

    def __init__(
        self,
        volumes: Volumes,
        proxy: Proxy,
        release: Release,
        gpu_count: int,
        hang_timeout_s: float,
    ) -> None:
        self._volumes, self._proxy, self._release = volumes, proxy, release
        self._gpu_count, self._hang_timeout_s = gpu_count, hang_timeout_s
        self._replicas: list[Replica] = []
        self._is_state_stale = False
        self._next_restart_time = 0.0

    def switch_release(self, request: SwitchRequest) -> None:
        """Start and verify the idle group, record the release, move the traffic, stop the rest.

        Moving the traffic is atomic, and is the last step that can fail. So after any error the
        old replicas still serve, the new ones have taken no call, and the state is restored.
        """
        group_index = 1 - self._proxy.live_group_index
        started: list[Replica] = []
        try:
            for index, ports in enumerate(self._proxy.groups[group_index]):
                started.append(Replica(self._volumes, request, ports, index % self._gpu_count))
                started[-1].start_watchdog(self._hang_timeout_s)
            self._volumes.write_live_release(request.release)
            self._proxy.switch_to(group_index)
        except BaseException as error:
            _run_on_all(Replica.kill, started)
            self._restore_state()
            if isinstance(error, ServeError | KeyboardInterrupt):
                raise
            raise ServeError(f"The new replicas could not take over: {error!r}") from error
        retired, self._replicas, self._release = self._replicas, started, request.release
        self._is_state_stale = False
        logger.info("Serving %s.", request.release)
        _run_on_all(Replica.drain_and_kill, retired)

    def handle_request(self, connection: socket.socket) -> None:
        """Answer one `SwitchRequest`. The switch completes even if the caller disconnects."""
        connection.settimeout(_CONTROL_TIMEOUT_S)
        with connection, connection.makefile() as lines:
            try:
                request = SwitchRequest.model_validate_json(lines.readline())
                if request.release != self._release:
                    self.switch_release(request)
                reply = SUCCESS_REPLY
            except (ServeError, ValueError, OSError) as error:
                reply = str(error)
                logger.error("%s\nStill serving %s.", reply, self._release)
            with suppress(OSError):
                connection.sendall(reply.encode())

    def recover(self) -> None:
        """Replace dead replicas. If nothing can serve, raise, so that the container restarts."""
        if not self._proxy.is_running:
            raise ServeError("nginx has stopped.")
        if self._is_state_stale:
            self._restore_state()
        dead_count = sum(not replica.is_running for replica in self._replicas)
        if not dead_count or time.monotonic() < self._next_restart_time:
            return
        logger.error("%d of %d replicas stopped. Replacing all.", dead_count, len(self._replicas))
        try:
            self.switch_release(SwitchRequest(release=self._release))
        except ServeError as error:
            if dead_count == len(self._replicas):
                raise
            logger.error("%s", error)
            self._next_restart_time = time.monotonic() + _RESTART_RETRY_DELAY_S

    def stop(self) -> None:
        self._proxy.stop()
        _run_on_all(Replica.stop, self._replicas)

    def _restore_state(self) -> None:
        """Record the release that serves. `recover` repeats this until it succeeds."""
        try:
            if self._volumes.read_live_release() != self._release:
                self._volumes.write_live_release(self._release)
            self._is_state_stale = False
        except OSError as error:
            if not self._is_state_stale:
                logger.error("Cannot restore %s yet: %s", self._volumes.state_file, error)
            self._is_state_stale = True


def _run_on_all(action: Callable[[Replica], None], replicas: Sequence[Replica]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(action, replicas))
