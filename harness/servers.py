"""Starts servers and other long-running processes, sealed off from any real account, and stops them."""

import contextlib
import fcntl
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import boto3

KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing123", "AWS_REGION": "us-east-1"}
# Port 9 refuses connections, so a program that is not told of its server reaches nothing.
SEALED = {
    **KEYS,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_ALLOW_HTTP": "true",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
START_SECONDS = 120
BUCKET = "lake"
UNASSIGNED_PORTS = range(20_000, 32_000)


def url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def client(service: str, port: int) -> Any:
    return boto3.client(
        service,
        endpoint_url=url(port),
        region_name=KEYS["AWS_REGION"],
        aws_access_key_id=KEYS["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=KEYS["AWS_SECRET_ACCESS_KEY"],
    )


def free_port() -> int:
    """A port that stays free until the caller's server binds it.

    The system hands out higher ports to any socket at any time. A lock keeps parallel runs from choosing the same one.
    """
    locks = Path(tempfile.gettempdir()) / f"alluvium-ports-{os.getuid()}"
    locks.mkdir(exist_ok=True)
    for port in UNASSIGNED_PORTS:
        lock = os.open(locks / str(port), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as listener:
                listener.bind(("127.0.0.1", port))
            return port
        except OSError:
            os.close(lock)
    raise RuntimeError("no port is free")


def accepts(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(
    command: Sequence[str | Path], environment: Mapping[str, str], log: Path
) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("wb") as out:
        process = subprocess.Popen(
            command,
            env={"PATH": os.environ["PATH"], "HOME": str(log.parent), **SEALED, **environment},
            cwd=log.parent,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def serving(
    command: Sequence[str | Path], environment: Mapping[str, str], log: Path, port: int
) -> Iterator[subprocess.Popen[bytes]]:
    with running(command, environment, log) as process:
        deadline = time.monotonic() + START_SECONDS
        while not accepts(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.02)
        yield process


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[int]:
    """Gives the port of an S3 server that has one empty bucket."""
    port = free_port()
    environment = {
        "MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"],
        "MINIO_KMS_SECRET_KEY": "test-key:" + "A" * 43 + "=",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = ["minio", "server", "--address", f"127.0.0.1:{port}", str(folder / "data")]
    with serving(command, environment, folder / "minio.log", port):
        s3, deadline = client("s3", port), time.monotonic() + START_SECONDS
        # It listens a little before it serves.
        while True:
            try:
                s3.create_bucket(Bucket=BUCKET)
                break
            except s3.exceptions.ClientError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
        yield port


@contextlib.contextmanager
def ministack(folder: Path) -> Iterator[int]:
    """Gives the port of an emulator of SQS and Kinesis."""
    port = free_port()
    # Without the last three it opens more listeners and reaches for Docker.
    environment = {
        "BIND_HOST": "127.0.0.1",
        "GATEWAY_PORT": str(port),
        "SFTP_ENABLED": "0",
        "IOT_MTLS_ENABLED": "0",
        "DOCKER_HOST": f"unix://{folder}/none.sock",
    }
    with serving(["ministack"], environment, folder / "ministack.log", port):
        yield port
