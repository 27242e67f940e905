"""A real PostgreSQL server in a temporary directory."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from lungserve.utils.processes import find_free_ports
from support.commands import skip_or_fail, wait_until

PASSWORD = "correct-horse"


@contextmanager
def start_postgres():
    """Yield the server's URL without a database name, and its data directory."""
    # Debian keeps the server's programs off the PATH.
    initdb = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=""
    )
    programs = Path(initdb or skip_or_fail("PostgreSQL")).resolve().parent
    with tempfile.TemporaryDirectory(prefix="lungserve-postgres-") as root:
        data, password, options = Path(root, "data"), Path(root, "password"), {"cwd": root}
        password.write_text(PASSWORD)
        if os.geteuid() == 0:
            # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (root, password):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        setup = ["-U", "lungserve", "-A", "password", "--pwfile", password, "-E", "UTF8", "-N"]
        subprocess.run(
            [programs / "initdb", data, "--no-locale", *setup],
            check=True,
            capture_output=True,
            **options,
        )
        (port,) = find_free_ports(1)
        address = ["-h", "127.0.0.1", "-p", str(port)]
        # Not UTC, to show that the session's time zone does not affect stored times.
        settings = ["-F", "-k", "", "-c", "timezone=Asia/Tokyo"]
        with subprocess.Popen(
            [programs / "postgres", "-D", data, *address, *settings],
            stderr=subprocess.DEVNULL,
            **options,
        ) as server:
            try:
                wait_until(lambda: subprocess.call([programs / "pg_isready", "-q", *address]) == 0)
                yield f"postgresql://lungserve:{PASSWORD}@127.0.0.1:{port}", data
            finally:
                server.send_signal(signal.SIGQUIT)
