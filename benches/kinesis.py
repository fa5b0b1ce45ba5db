"""Starts `kinesis_server.py` in a process of its own, and asks it what has happened."""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import json_protocol
import kinesis_server
from measure import WORK

from harness import servers

SOURCE = f"kinesis://{kinesis_server.NAME}"


@dataclass(frozen=True)
class Audit:
    """What the stream has served. The difference of two covers the time between them."""

    seconds: float
    calls: Counter[str]
    """By action, refused ones too."""
    throttled: int
    quota_seconds: list[float]
    """For each shard, the bytes read as the time that its quota takes to give them."""

    def __sub__(self, earlier: "Audit") -> "Audit":
        return Audit(
            self.seconds - earlier.seconds,
            self.calls - earlier.calls,
            self.throttled - earlier.throttled,
            [now - then for now, then in zip(self.quota_seconds, earlier.quota_seconds, strict=True)],
        )

    @property
    def quota_share(self) -> float:
        return sum(self.quota_seconds) / len(self.quota_seconds) / self.seconds

    @property
    def throttled_share(self) -> float:
        return self.throttled / max(1, self.calls["GetRecords"])


@dataclass(frozen=True)
class Stream:
    port: int

    def audit(self) -> Audit:
        found = json_protocol.call(self.port, "Audit")
        throttled = found["refusals"].pop("ProvisionedThroughputExceededException", 0)
        if found["refusals"]:
            raise SystemExit(f"Kinesis refused calls: {found['refusals']}")
        return Audit(found["time"], Counter(found["calls"]), throttled, found["quota_seconds"])


@contextlib.contextmanager
def stream(bodies: Path, age_seconds: float, rates: list[float]) -> Iterator[Stream]:
    port = servers.free_port()
    command = [sys.executable, kinesis_server.__file__, *map(str, [port, bodies, age_seconds, *rates])]
    with servers.serving(command, {}, WORK / "kinesis.log", port):
        yield Stream(port)
