"""Many writers at once, and a world that stops cooperating."""

import os
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.program import BUILT, lines, numbered
from support.readers import ids

from harness.servers import SEALED

NOBODY = 65534


def test_sixteen_processes_create_and_write_one_table(alluvium, tmp_path, minio_port, remote):
    direct = {"AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{minio_port}"}
    for writer in range(16):
        (tmp_path / f"{writer}.jsonl").write_bytes(lines(numbered(writer * 8, writer * 8 + 8, **{f"c{writer % 4}": 1})))
    writers = [alluvium.start("ingest", f"{n}.jsonl", remote, "--flush-messages", 1, env=direct) for n in range(16)]
    assert [writer.wait() for writer in writers] == [0] * 16
    assert ids(remote) == list(range(128))


def test_credentials_that_expire_midway_are_named_and_lose_nothing(alluvium, tmp_path, s3, remote):
    (tmp_path / "in").write_bytes(lines(numbered(0, 10)))
    expired = (400, b"<Error><Code>ExpiredToken</Code></Error>")
    s3.fault = lambda request: expired if sum(seen.is_commit for seen in s3.requests) > 3 else None
    assert "renew them" in alluvium.ingest("in", remote, "--flush-messages", 1, code=1)["log"]
    s3.fault = lambda request: None
    alluvium.ingest("in", remote)
    assert ids(remote) == list(range(10))


def test_a_disk_that_takes_no_more_is_named_and_loses_nothing(alluvium, tmp_path, table):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    (tmp_path / "in").write_bytes(lines([{"id": 0}, {"id": 1, "t": os.urandom(50_000).hex()}]))
    process = alluvium.start("ingest", "in", table, "--flush-messages", 1, preexec_fn=limit_files)
    said = process.communicate()[1].decode()
    assert process.returncode == 1 and f"cannot write {table}/" in said and "make room" in said
    assert ids(table) == [0]
    alluvium.ingest("in", table)
    assert ids(table) == [0, 1]


@pytest.mark.parametrize(
    ("closed", "options", "message"),
    [("", [], "cannot write {}/table"), ("table/_delta_log", ["--check"], "cannot write in {}/table/_delta_log")],
)
def test_a_folder_that_cannot_be_written_is_named(closed, options, message):
    with tempfile.TemporaryDirectory() as name:
        # Permissions do not hold for root, and the checkout may be closed to anyone else.
        program, folder = shutil.copy(BUILT / "alluvium", name), Path(name, closed)
        folder.mkdir(parents=True, exist_ok=True)
        for path in [Path(name), *Path(name).glob("table")]:
            path.chmod(0o777)
        folder.chmod(0o555)
        user = NOBODY if os.geteuid() == 0 else None
        command = [program, "ingest", "-", f"{name}/table", *options]
        done = subprocess.run(command, input=b'{"id":1}', capture_output=True, user=user, env=SEALED, cwd="/")
        folder.chmod(0o700)
    said = done.stderr.decode()
    assert done.returncode == 1 and message.format(name) in said and "permissions" in said
