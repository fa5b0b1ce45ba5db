"""A change of type: a rewrite beside a writer that goes on committing, against packing the same files."""

import json
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import data
import polars
from append import TABLE
from measure import ALLUVIUM, WORK, Run, compare, run, target

ROWS = 5_000_000
FILE_ROWS = 100_000
SEED = WORK / "retype"
QUIET = ["--optimize-every", "off", "--vacuum-every", "off"]


@contextmanager
def writer() -> Iterator[list[data.Record]]:
    """A pipeline that is sent 100 clicks ten times a second. Gives those that were sent."""
    command = [str(ALLUVIUM), "ingest", "-", str(TABLE), "--flush-interval", "200ms", *QUIET]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    pipe, clicks, done = process.stdin, data.clicks(ROWS), threading.Event()
    assert pipe
    sent: list[data.Record] = []

    def send() -> None:
        while not done.wait(0.1):
            sent.extend(next(clicks) for _ in range(100))
            pipe.write("".join(json.dumps(click) + "\n" for click in sent[-100:]).encode())
            pipe.flush()

    sender = threading.Thread(target=send)
    sender.start()
    try:
        time.sleep(1)
        yield sent
    finally:
        done.set()
        sender.join()
        pipe.close()
        if process.wait():
            raise SystemExit("the writer failed")


def speed() -> None:
    shutil.rmtree(SEED, ignore_errors=True)
    run([ALLUVIUM, "ingest", data.file(WORK, data.clicks, ROWS), SEED, "--flush-messages", str(FILE_ROWS), *QUIET])
    pauses: list[float] = []

    def beside_a_writer(command: str, *options: str, kind: type[polars.DataType]) -> Run:
        shutil.rmtree(TABLE, ignore_errors=True)
        shutil.copytree(SEED, TABLE)
        with writer() as sent:
            started = time.time()
            measured = run([ALLUVIUM, command, TABLE, *options])
            time.sleep(1)
        found = polars.scan_delta(str(TABLE)).select("user_id").collect()
        if found["user_id"].count() != ROWS + len(sent) or not isinstance(found["user_id"].dtype, kind):
            raise SystemExit(f"{command} left the wrong rows")
        entries = [entry for entry in TABLE.glob("_delta_log/*.json") if b"STREAMING UPDATE" in entry.read_bytes()]
        times = sorted(entry.stat().st_mtime for entry in entries)
        pauses.extend(b - a for a, b in pairwise(times) if b > started and command == "rewrite")
        return measured

    ways = {
        "rewrite": lambda: beside_a_writer("rewrite", "--schema", "user_id double", kind=polars.Float64),
        "optimize": lambda: beside_a_writer("optimize", kind=polars.Int64),
    }
    seconds = compare(f"A retype of {ROWS:,} rows in {ROWS // FILE_ROWS} files, beside a writer", ways)
    share = seconds["rewrite"] / seconds["optimize"]
    target(f"{share:.2f}x as long as optimize (at most 1.5x)", share <= 1.5)
    target(f"commits went on, at most {max(pauses):.1f} s apart", max(pauses) < seconds["rewrite"])
