"""Real MongoDB servers: alone, in a replica set, and behind mongos."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pymongo

from .servers import START_SECONDS, free_port, serving

Client = pymongo.MongoClient[dict[str, Any]]
SMALL = ("--wiredTigerCacheSizeGB", "0.25")


@contextlib.contextmanager
def mongod(folder: Path, *options: str | Path) -> Iterator[int]:
    """Gives its port."""
    port = free_port()
    (data := folder / str(port)).mkdir(parents=True)
    command: list[str | Path] = ["mongod", "--bind_ip", "127.0.0.1", "--port", str(port), "--nounixsocket"]
    with serving([*command, "--dbpath", data, *options], {}, folder / f"mongod-{port}.log", port):
        yield port


def initiate(name: str, ports: Sequence[int]) -> None:
    with Client("127.0.0.1", ports[0], directConnection=True) as client:
        members = [{"_id": index, "host": f"127.0.0.1:{port}"} for index, port in enumerate(ports)]
        client.admin.command("replSetInitiate", {"_id": name, "members": members})
        deadline = time.monotonic() + START_SECONDS
        # Any member may win.
        while not (hello := client.admin.command("hello"))["isWritablePrimary"] and hello.get("primary") in (
            None,
            hello.get("me"),
        ):
            if time.monotonic() > deadline:
                raise RuntimeError("MongoDB elected no primary")
            time.sleep(0.05)


@contextlib.contextmanager
def replica_set(folder: Path, *options: str | Path, members: int = 1, name: str = "rs0") -> Iterator[str]:
    """Gives its hosts, as a URL has them."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(mongod(folder, "--replSet", name, *options)) for _ in range(members)]
        initiate(name, ports)
        yield ",".join(f"127.0.0.1:{port}" for port in ports)


@contextlib.contextmanager
def two_shards(folder: Path) -> Iterator[str]:
    """Gives the address of mongos. The shards are named a and b."""
    options = (*SMALL, "--oplogSize", "64", "--setParameter", "periodicNoopIntervalSecs=1")
    with contextlib.ExitStack() as stack:
        config, port = stack.enter_context(replica_set(folder, "--configsvr", *options, name="config")), free_port()
        command = ["mongos", "--bind_ip", "127.0.0.1", "--port", str(port), "--nounixsocket"]
        stack.enter_context(serving([*command, "--configdb", f"config/{config}"], {}, folder / "mongos.log", port))
        with Client("127.0.0.1", port) as client:
            for name in "ab":
                shard = stack.enter_context(replica_set(folder, "--shardsvr", *options, name=name))
                client.admin.command("addShard", f"{name}/{shard}", name=name)
        yield f"127.0.0.1:{port}"
