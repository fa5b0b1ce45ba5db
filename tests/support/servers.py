"""Starts the servers that a suite needs, or skips it."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from harness import servers
from harness.servers import free_port


def require(program, suite, package, installer="micromamba"):
    """Skips the suite if the program is missing. Under CI that is a failure."""
    if found := shutil.which(program):
        return found
    why = (
        f"the {suite} suite needs `{program}`: install {installer} and run scripts/test again, or put {package} on PATH"
    )
    return pytest.fail(why) if os.environ.get("CI") else pytest.skip(why)


def serving(command, port, folder, env):
    return servers.serving(command, env, folder / f"server-{port}.log", port)


def minio(folder):
    require("minio", "S3", "MinIO's server")
    return servers.minio(folder)


def ministack(folder):
    require("ministack", "SQS", "ministack")
    return servers.ministack(folder)


def on_node(program):
    """The command for one of npm's Kinesis emulators, held to 127.0.0.1."""
    script = Path(require(program, "Kinesis", program, installer="npm")).resolve()
    node = require("node", "Kinesis", "Node.js", installer="npm")
    return [node, "--require", Path(__file__).with_name("loopback.cjs"), script]


@contextlib.contextmanager
def kinesis_local(folder):
    port, command = free_port(), on_node("kinesis-local")
    changes = ["CREATE_STREAM", "DELETE_STREAM", "SPLIT_SHARD", "MERGE_SHARDS"]
    env = {
        "KINESIS_MOCK_PLAIN_PORT": str(port),
        "KINESIS_MOCK_TLS_PORT": str(free_port()),
        "KINESIS_MOCK_CERT_PATH": str(command[-1].with_name("server.json")),
        "SHARD_LIMIT": "1000",
        "LOG_LEVEL": "ERROR",
        **{f"{change}_DURATION": "1ms" for change in changes},
    }
    with serving(command, port, folder, env):
        yield port


@contextlib.contextmanager
def kinesalite(folder):
    port = free_port()
    at_once = [f"--{change}StreamMs=0" for change in ("create", "update", "delete")]
    with serving([*on_node("kinesalite"), f"--port={port}", "--shardLimit=1000", *at_once], port, folder, {}):
        yield port
