"""The services of compose.yaml as processes here, with the commands and variables that it gives.

Each service sees its own volumes alone, under a directory that acts as its root. Every host name
becomes loopback, and every port a free one.
"""

import functools
import grp
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

from lungserve.utils.processes import find_free_ports
from lungserve_cli.app import build_app
from support.commands import ROOT, skip_or_fail, wait_until

TOOLS = ROOT / ".venv" / "tools"
CPU, NETWORK = "compose.cpu.yaml", "compose.network.yaml"
_PORTS = ("8001", "8002", "8443", "8080", "7860", "7443", "9090", "8089", "9112", "11112")
_PATHS = re.compile(r"(?<![\w/.])/(secrets|models|spool|prometheus|var/lib/|etc/)")


def find_tool(name):
    path = os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or skip_or_fail(f"{name}; see docs/development.md")


@functools.cache
def load_compose(*overrides, **variables):
    files = [word for file in ("compose.yaml", *overrides) for word in ("-f", ROOT / file)]
    options = ["--env-file", os.devnull, "--profile", "*", "config", "--format", "json"]
    result = subprocess.run(
        [find_tool("docker-compose"), *files, *options],
        capture_output=True,
        text=True,
        env=variables,
    )
    if result.returncode or result.stderr:
        raise ValueError(result.stderr)
    return json.loads(result.stdout)["services"]


def get_command(service, *arguments):
    """As `docker compose run` joins them. Our images' entry point is `lungserve`."""
    program = "prometheus" if "prometheus" in service["image"] else "lungserve"
    return [*(service.get("entrypoint") or [program]), *(arguments or service.get("command") or [])]


def parse_options(words):
    """Return the arguments that the command line `words` binds, with defaults."""
    _, bound, _ = build_app().parse_args(words, exit_on_error=False)
    bound.apply_defaults()
    return SimpleNamespace(**bound.arguments)


class Stack(ExitStack):
    """`triton` is a running `LocalTriton`, whose program stands in for the one in the image."""

    def __init__(self, services, models, triton):
        super().__init__()
        self.services, self.models = services, models
        # Short, because a socket's path may have 107 characters.
        self.root = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stack")))
        self.root.chmod(0o711)
        self.ports = dict(zip(_PORTS, find_free_ports(len(_PORTS)), strict=True))
        self.bin = self.root / "bin"
        self.bin.mkdir()
        self._install_triton_wrapper(triton)
        # conda-forge's nginx defaults to the group "nobody", which Debian lacks.
        nginx = [find_tool("nginx"), "-g", f"user nobody {grp.getgrgid(65534).gr_name};"]
        (self.bin / "nginx").write_text(f'#!/bin/sh\nexec {shlex.join(nginx)} "$@"\n')
        (self.bin / "nginx").chmod(0o755)
        directories = [self.bin, Path(sys.executable).parent]
        self.path = os.pathsep.join([*map(str, directories), os.environ["PATH"]])

    def get_address(self, port):
        return f"127.0.0.1:{self.ports[str(port)]}"

    def read_secret(self, name):
        return self.run("secrets", name).strip()

    def run(self, name, *arguments, expect=0, **options):
        command, variables = self._prepare(name, get_command(self.services[name], *arguments))
        result = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=300, **options
        )
        assert result.returncode == expect, result.stdout + result.stderr
        assert not re.search("^Traceback", result.stderr, re.MULTILINE), result.stderr[-3000:]
        return result.stdout + result.stderr

    @contextmanager
    def start_service(self, name, is_healthy=None):
        """Yields the process once the service's own health check passes."""
        command, variables = self._prepare(name, get_command(self.services[name]))
        probe, _ = self._prepare(name, self.services[name]["healthcheck"]["test"][1:])
        log = self.root / f"{name}.log"
        with log.open("a") as file:
            process = psutil.Popen(command, env=variables, stdout=file, stderr=file)

        def is_service_healthy():
            assert process.poll() is None, log.read_text()[-3000:]
            if is_healthy:
                return is_healthy()
            return not subprocess.run(probe, env=variables, capture_output=True).returncode

        try:
            wait_until(is_service_healthy, 180)
            yield process
        finally:
            descendants = process.children(recursive=True) if process.poll() is None else []
            if process.poll() is None:
                process.terminate()
                psutil.wait_procs([process], 70)
            # As when a container ends.
            for member in (process, *descendants):
                with suppress(psutil.NoSuchProcess):
                    member.kill()

    def translate(self, name, text):
        text = _PATHS.sub(lambda found: f"{self.root / name}{found[0]}", text)
        text = re.sub(r"\b(triton|gateway|demo)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        return re.sub(
            r"(?<=[:=])\d+\b", lambda found: str(self.ports.get(found[0], found[0])), text
        )

    def get_file(self, name, path):
        """Return the path of a service's file. Config files are translated copies."""
        self._mount(name)
        return self.root / name / path.lstrip("/")

    def _prepare(self, name, command):
        self._mount(name)
        variables = {
            "PATH": self.path,
            "HOME": str(self.root / name / "tmp"),
            "TMPDIR": str(self.root / name / "tmp"),
        }
        for key, value in self.services[name].get("environment", {}).items():
            variables[key] = self.translate(name, value)
        words = [self.translate(name, str(word)) for word in command]
        return [variables["TMPDIR"] if word == "/tmp" else word for word in words], variables

    def _mount(self, name):
        if (self.root / name).exists():
            return
        (self.root / name / "tmp").mkdir(parents=True)
        for volume in self.services[name].get("volumes", []):
            target = self.root / name / volume["target"].lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            if volume["target"] == "/models":
                target.symlink_to(self.models)
            elif volume["type"] == "bind":
                for file in shutil.copytree(volume["source"], target).iterdir():
                    file.write_text(self.translate(name, file.read_text()))
            else:
                source = self.root / "volumes" / volume["source"]
                source.mkdir(parents=True, exist_ok=True)
                target.symlink_to(source)

    def _install_triton_wrapper(self, triton):
        descendants = psutil.Process(triton.pid).children()
        server = next(child for child in descendants if child.name() == "tritonserver")
        program, *options = server.cmdline()
        backends = next(option for option in options if option.startswith("--backend-directory"))
        needed = [
            f"{key}={value}"
            for key, value in server.environ().items()
            if key in ("LD_LIBRARY_PATH", "PATH") or key.startswith("LUNGSERVE_")
        ]
        regions = f"--backend-config=python,shm-region-prefix-name={self.root.name}"
        script = self.bin / "tritonserver"
        words = shlex.join(["env", *needed, program, backends, regions])
        script.write_text(f'#!/bin/sh\nexec {words}_$$_ "$@"\n')
        script.chmod(0o755)
        self.callback(
            lambda: [file.unlink() for file in Path("/dev/shm").glob(f"{self.root.name}*")]
        )
