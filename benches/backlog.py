"""One Lambda invocation on a deep queue: messages a second, and SQS requests a message."""

import json
from dataclasses import dataclass

import data
import lambda_runtime
import s3
import sqs
from lambda_runtime import MEMORY_MB, TIMEOUT_SECONDS
from measure import WORK, Run, target
from sqs_server import ROUND_TRIP_SECONDS
from trigger import Trigger

from harness import servers

ROUNDS = 5
DEPTH = 300_000


@dataclass(frozen=True)
class Landing:
    run: Run
    messages: int
    """Those that the function took from the queue itself. Its trigger's are not counted."""
    requests: int

    @property
    def rate(self) -> float:
        return self.messages / self.run.seconds

    def __str__(self) -> str:
        return (
            f"{self.rate:6,.0f} a second: {self.messages:7,} messages in {self.run.seconds:5.2f} s"
            f"  {self.run.cpu_seconds:5.2f} s CPU  {self.run.peak_mib:4.0f} MiB peak"
        )


def land(table: s3.Table, variables: dict[str, str]) -> Landing:
    """The first invocation of a new instance, on a table that exists."""
    bodies, trigger = data.file(WORK, data.clicks, DEPTH), Trigger()
    with lambda_runtime.instance(table.uri, table.port) as creator:
        creator.invoke(trigger.event(100))
    with sqs.queue(bodies) as queue:
        source = {"BUFFER_MORE_QUEUE_URL": queue.url, "AWS_ENDPOINT_URL_SQS": servers.url(queue.port)}
        with lambda_runtime.instance(table.uri, table.port, source | variables) as function:
            run = function.invoke(trigger.event(10))
        audit = queue.audit()
    if audit.unfinished:
        raise SystemExit(f"{audit.unfinished} messages were received and not deleted")
    lines = bodies.read_text(encoding="utf-8").splitlines()
    table.check("event_id", trigger.event_ids + [json.loads(lines[line])["event_id"] for line in audit.deleted])
    return Landing(run, len(audit.deleted), sum(audit.requests.values()))


def speed() -> None:
    print(
        f"\nOne invocation of {TIMEOUT_SECONDS} s and {MEMORY_MB} MB, on a queue of {DEPTH:,} that is"
        f" {ROUND_TRIP_SECONDS * 1000:.0f} ms away; the median of {ROUNDS} rounds"
    )
    with s3.minio() as port:
        landings = [land(s3.Table(port, f"round-{index}"), {}) for index in range(ROUNDS)]
        single = land(s3.Table(port, "single"), {"ALLUVIUM_MAX_RECEIVERS": "1"})
    landings.sort(key=lambda landing: landing.rate)
    median = landings[ROUNDS // 2]
    print(f"  default       {median}  ({landings[0].rate:,.0f} to {landings[-1].rate:,.0f} a second)")
    print(f"  one receiver  {single}  (one round)")
    target(
        f"{median.rate:,.0f} messages a second (at least 7,000), {median.rate / single.rate:.0f}x one receiver",
        median.rate >= 7000,
    )
    requests = max(landing.requests / landing.messages for landing in landings)
    target(f"{requests:.4f} SQS requests a message in the worst round (at most 0.205)", requests <= 0.205)
