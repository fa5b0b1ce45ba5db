"""A real PostgreSQL server in a temporary folder."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psycopg

from .servers import START_SECONDS, free_port

SETTINGS = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "wal_level": "logical", "fsync": "off"}


def programs() -> Path:
    """The folder that POSTGRES_BIN names, or the pinned version's, or that of the `postgres` on PATH."""
    pinned = Path(__file__).resolve().parents[1] / ".tools/conda/bin/postgres"
    # Root's server runs as nobody, who cannot enter a private folder.
    is_usable = pinned.exists() and (os.geteuid() != 0 or all(it.stat().st_mode & 1 for it in pinned.parents))
    found = pinned if is_usable else Path(shutil.which("postgres") or "").resolve()
    return Path(os.environ.get("POSTGRES_BIN") or found.parent)


class Postgres:
    def __init__(self, folder: Path, settings: Mapping[str, str]) -> None:
        self.programs = programs()
        self.folder, self.data, self.port = folder, folder / "data", free_port()
        self.settings = {**SETTINGS, **settings}
        self.process: subprocess.Popen[bytes] | None = None
        self.owner: dict[str, Any] = {"cwd": folder, "env": {"PATH": os.environ["PATH"]}}
        # It refuses to run as root.
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
            self.owner |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def as_owner(self, *command: str | Path) -> None:
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self.owner)

    def create(self) -> None:
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        self.as_owner(self.programs / "initdb", *options, self.data)

    def start(self) -> None:
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        command: list[str | Path] = [self.programs / "postgres", "-D", self.data, "-p", str(self.port), *settings]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **self.owner)
        deadline = time.monotonic() + START_SECONDS
        while True:
            with contextlib.suppress(psycopg.OperationalError), self.connect():
                return
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"PostgreSQL did not start:\n{(self.folder / 'log').read_text()}")
            time.sleep(0.02)

    def stop(self, how: int = signal.SIGINT) -> None:
        """SIGINT shuts it down in order. SIGQUIT is a crash that, unlike SIGKILL, ends its children too."""
        if self.process:
            self.process.send_signal(how)
            self.process.wait(START_SECONDS)

    def url(self, db: str = "postgres", user: str = "postgres") -> str:
        return f"postgres://{user}@127.0.0.1:{self.port}/{db}"

    def connect(self, db: str = "postgres", **options: Any) -> psycopg.Connection[Any]:
        return psycopg.connect(self.url(db), autocommit=True, **options)

    def client(self, program: str, db: str, *arguments: str) -> Sequence[str | Path]:
        """The command for one of its client programs."""
        return [self.programs / program, *arguments, *([] if program == "pgbench" else ["-d"]), self.url(db)]


@contextlib.contextmanager
def postgres(**settings: str) -> Iterator[Postgres]:
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder), settings)
        server.create()
        try:
            server.start()
            yield server
        finally:
            server.stop(signal.SIGQUIT)
