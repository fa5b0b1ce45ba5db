"""Starts `sqs_server.py` in a process of its own, and asks it what has happened."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import json_protocol
import sqs_server
from measure import WORK

from harness import servers


@dataclass(frozen=True)
class Audit:
    requests: dict[str, int]
    """Billed requests, by action."""
    deleted: list[int]
    """Messages, by their line in the file of bodies, from 0."""
    unfinished: int
    """How many were received and not deleted."""


@dataclass(frozen=True)
class Queue:
    port: int

    @property
    def url(self) -> str:
        return f"{servers.url(self.port)}/000000000000/clicks"

    def audit(self) -> Audit:
        return Audit(**json_protocol.call(self.port, "Audit"))


@contextlib.contextmanager
def queue(bodies: Path) -> Iterator[Queue]:
    port = servers.free_port()
    with servers.serving([sys.executable, sqs_server.__file__, str(port), bodies], {}, WORK / "sqs.log", port):
        yield Queue(port)
