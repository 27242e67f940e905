"""The private Python environment of the local Triton, created with uv on first use and cached.

The `tritonserver` in NVIDIA's `nvidia-pytriton` wheel embeds Python 3.13 at the newest. In an
environment of its own, it constrains neither lungserve's Python nor its libraries.
"""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Literal

from filelock import FileLock
from uv import find_uv_bin

from lungserve.utils.atomic_io import (
    commit_directory,
    create_staging_directory,
    remove_stale_staging_directories,
    write_file_atomically,
)
from lungserve_deploy.errors import ServeError

type RuntimeKind = Literal["cpu", "cuda"]

KIND_VARIABLE: Final = "LUNGSERVE_TRITON_RUNTIME"
CACHE_VARIABLE: Final = "LUNGSERVE_CACHE_DIR"
_PYTHON_VERSIONS = ("3.13", "3.12", "3.11")
_MIN_GLIBC = (2, 35)
# Holds the path of the interpreter's shared library.
_LIBPYTHON_FILE = "libpython.txt"
# A Python that was moved after it was built still reports its old LIBDIR.
_PRINT_LIBRARY_DIRECTORIES = (
    "import sys, sysconfig; print(sysconfig.get_config_var('LIBDIR'), sys.base_prefix + '/lib', "
    "sep='\\n')"
)
_ALTERNATIVE = "Or use --embedded, which needs no server, or pass a server's --url."


@dataclass(frozen=True, slots=True)
class Runtime:
    """A complete environment at `path`."""

    kind: RuntimeKind
    path: Path

    @property
    def server_directory(self) -> Path:
        return next(self.path.glob("lib/python*/site-packages/pytriton/tritonserver"))

    @property
    def stub(self) -> Path:
        """The program that runs one model's Python code."""
        version = self.server_directory.parents[2].name.removeprefix("python")
        return (
            self.server_directory / "python_backend_stubs" / version / "triton_python_backend_stub"
        )

    @property
    def libpython(self) -> Path:
        return Path((self.path / _LIBPYTHON_FILE).read_text("utf-8"))

    @property
    def is_usable(self) -> bool:
        """False if it was never created, or if its interpreter was removed since."""
        required = (self.path / "bin" / "python", self.path / _LIBPYTHON_FILE)
        return all(path.exists() for path in required) and self.libpython.exists()

    def build_environment(self) -> dict[str, str]:
        """Return the variables under which Triton's embedded Python uses this environment."""
        libraries = self.server_directory.parents[1] / "nvidia_pytriton.libs", self.libpython.parent
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTHON")
        }
        return inherited | {
            "LD_LIBRARY_PATH": _prepend_paths("LD_LIBRARY_PATH", *libraries),
            # The stub takes the environment of the first python3 on PATH.
            "PATH": _prepend_paths("PATH", self.path / "bin"),
            KIND_VARIABLE: self.kind,
        }


def ensure_runtime(kind: RuntimeKind | None = None) -> Runtime:
    """Return the cached runtime, creating it first if needed.

    `kind` defaults to `LUNGSERVE_TRITON_RUNTIME`, and then to `cpu`.

    Raises:
        ServeError: The platform is not supported, or the creation failed.
    """
    _check_platform()
    kind = kind or _read_kind_variable()
    directory = Path(__file__).with_name("requirements")
    requirements = [directory / "common.txt", directory / f"{kind}.txt"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in requirements)).hexdigest()
    runtime = Runtime(kind, _get_cache_directory() / f"triton-{kind}-{digest[:12]}")
    if runtime.is_usable:
        return runtime
    try:
        with FileLock(runtime.path.with_name(".lock")):
            if not runtime.is_usable:
                _create_runtime(runtime, requirements)
    except OSError as error:
        raise ServeError(
            f"Triton's runtime cannot be written to {runtime.path.parent}: {error.strerror}. "
            f"Set {CACHE_VARIABLE} to a writable directory with free space."
        ) from error
    return runtime


def _create_runtime(runtime: Runtime, requirements: list[Path]) -> None:
    cache = runtime.path.parent
    remove_stale_staging_directories(cache)
    shutil.rmtree(runtime.path, ignore_errors=True)
    print(f"Creating Triton's {runtime.kind} runtime in {runtime.path}, once.", file=sys.stderr)
    python, libpython = _find_python(cache) or _download_python(cache)
    with create_staging_directory(cache) as staged:
        arguments = ["--compile-bytecode", *(f"--requirements={path}" for path in requirements)]
        if not (
            _run_uv(cache, "venv", "--quiet", "--relocatable", "--python", python, staged)
            and _run_uv(cache, "pip", "install", "--no-deps", "--python", staged, *arguments)
        ):
            raise ServeError(
                "Triton's runtime could not be installed; uv's message is above. Check the network "
                f"and the disk space (UV_DEFAULT_INDEX selects a mirror), and retry. {_ALTERNATIVE}"
            )
        write_file_atomically(staged / _LIBPYTHON_FILE, str(libpython))
        commit_directory(staged, runtime.path)


def _find_python(cache: Path) -> tuple[str, Path] | None:
    """Return an installed interpreter that Triton can embed, and its shared library."""
    command = [find_uv_bin(), "python", "list", "--only-installed", "--output-format=json"]
    listing = subprocess.run(command, cwd=cache, capture_output=True, text=True).stdout
    for python in json.loads(listing or "[]"):
        version = "{major}.{minor}".format(**python["version_parts"])
        build = python["implementation"], python["variant"]
        if version not in _PYTHON_VERSIONS or build != ("cpython", "default"):
            continue
        # The path may be a version manager's shim, whose target depends on the working directory.
        probe = f"{_PRINT_LIBRARY_DIRECTORIES}; print(sys.executable)"
        command = [python["path"], "-I", "-c", probe]
        lines = subprocess.run(
            command, cwd=cache, capture_output=True, text=True
        ).stdout.splitlines()
        for directory in lines[:-1]:
            if (libpython := Path(directory, f"libpython{version}.so.1.0")).exists():
                return lines[-1], libpython
    return None


def _download_python(cache: Path) -> tuple[str, Path]:
    _run_uv(cache, "python", "install", "--no-bin", _PYTHON_VERSIONS[0])
    if found := _find_python(cache):
        return found
    raise ServeError(
        "Triton needs Python 3.11, 3.12 or 3.13 with its shared library. None is installed, and uv "
        "could not download one. Install one (apt install python3.11 libpython3.11). "
        f"{_ALTERNATIVE}"
    )


def _run_uv(cache: Path, *arguments: str | Path) -> bool:
    # In the cache directory, where uv finds no settings of the user's current project.
    command = [find_uv_bin(), *arguments]
    return subprocess.run(command, cwd=cache, stdout=subprocess.DEVNULL).returncode == 0


def _check_platform() -> None:
    library, version = platform.libc_ver()
    if library != "glibc" or tuple(map(int, version.split(".")[:2])) < _MIN_GLIBC:
        system = f"{platform.system()} {library} {version}".strip()
        raise ServeError(
            "Triton's wheel needs Linux with glibc 2.35 or later (Ubuntu 22.04, Debian 12), "
            f"and this is {system}. Use the embedded engine instead, or pass a server's --url."
        )


def _read_kind_variable() -> RuntimeKind:
    match os.environ.get(KIND_VARIABLE) or "cpu":
        case "cpu":
            return "cpu"
        case "cuda":
            return "cuda"
        case value:
            raise ServeError(f"{KIND_VARIABLE} must be cpu or cuda, not {value!r}.")


def _get_cache_directory() -> Path:
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache / "lungserve").expanduser().absolute()


def _prepend_paths(variable: str, *directories: Path) -> str:
    return os.pathsep.join(filter(None, [*map(str, directories), os.environ.get(variable)]))
