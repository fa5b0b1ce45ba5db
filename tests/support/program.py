"""Drives the built program."""

import json
import os
import subprocess
import time
from pathlib import Path

from harness.servers import SEALED

ROOT = Path(__file__).resolve().parents[2]
BUILT = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "debug"


class Program:
    def __init__(self, folder):
        self.folder = folder
        self.env = dict(SEALED)
        self.started = []

    def environment(self, extra=None):
        return {name: value for name, value in {**self.env, **(extra or {})}.items() if value is not None}

    def command(self, *args, env=None):
        return {"args": [BUILT / "alluvium", *map(str, args)], "cwd": self.folder, "env": self.environment(env)}

    def start(self, *args, env=None, **options):
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        self.started.append(subprocess.Popen(**self.command(*args, env=env), **streams))
        return self.started[-1]

    def run(self, *args, code=0, stdin=b"", env=None):
        process = self.start(*args, env=env)
        out, err = (stream.decode() for stream in process.communicate(stdin, timeout=300))
        assert process.returncode == code and "panicked" not in err, f"exit {process.returncode}\n{out}{err}"
        return subprocess.CompletedProcess(args, code, out, err)

    def reported(self, *args, **options):
        """Runs a command, and gives its report with its stderr under `log`."""
        path = self.folder / "report.json"
        done = self.run(*args, "--report", path, **options)
        return json.loads(path.read_text() or "{}") | {"log": done.stderr}

    def ingest(self, *args, **options):
        return self.reported("ingest", *args, **options)

    def land(self, records, table, *args, **options):
        """Lands records from a file of their own."""
        path = self.folder / f"input-{len(self.started)}.jsonl"
        path.write_bytes(lines(records))
        return self.ingest(path, table, *args, **options)

    def show(self, table, *args, **options):
        return [json.loads(line) for line in self.run("show", table, "--json", *args).stdout.split("\n")[:-1]]

    def status(self, table, *args):
        return json.loads(self.run("status", table, "--json", *args).stdout)

    def stop_all(self):
        for process in self.started:
            process.kill()
            process.wait()


def lines(records):
    """JSON Lines. A string is taken as a line's text."""
    return "".join((record if isinstance(record, str) else json.dumps(record)) + "\n" for record in records).encode()


def numbered(start, stop, **fields):
    return [{"id": number, **fields} for number in range(start, stop)]


def wait_until(condition, what="the condition"):
    """The limit only ends a test that hangs."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result
