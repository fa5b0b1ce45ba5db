"""Landing a Kafka topic: speed beside a Python consumer, and beside one that only reads."""

import sys
import uuid

import consumers
import data
import kafka
from append import CLICKS, TABLE, land
from measure import ALLUVIUM, WORK, Run, run, target

from harness import servers
from harness.kafka import MockCluster

ROUNDS = 3
# What a broker makes a new group wait by default.
JOIN_SECONDS = 3
OURS, PEER, READER = "Alluvium", "confluent-kafka + pyarrow + deltalake", "confluent-kafka, reading only"


def consume(name: str, brokers: str, count: int) -> Run:
    group = uuid.uuid4().hex
    if name == OURS:
        return land([ALLUVIUM, "ingest", f"kafka://{brokers}/{kafka.TOPIC}", TABLE, "--drain", "--group", group], count)
    command = [sys.executable, consumers.__file__, brokers, kafka.TOPIC, group, str(count)]
    return land([*command, TABLE], count) if name == PEER else run(command, servers.SEALED)


def race(cluster: MockCluster, count: int, join_seconds: int) -> dict[str, Run]:
    cluster.delay_joins(join_seconds * 1000)
    runs: dict[str, list[Run]] = {OURS: [], PEER: [], READER: []}
    for _ in range(ROUNDS):
        for name, measured in runs.items():
            measured.append(consume(name, cluster.address, count))
    print(
        f"  with a wait of {join_seconds} s to join the group" if join_seconds else "  with no wait to join the group"
    )
    medians = {name: sorted(measured)[ROUNDS // 2] for name, measured in runs.items()}
    for name, median in medians.items():
        print(
            f"    {name:38} {count / median.seconds:9,.0f} a second  {median.seconds:5.2f} s"
            f" ({min(runs[name]).seconds:.2f} to {max(runs[name]).seconds:.2f})"
            f"  {median.cpu_seconds:5.2f} s CPU  {median.peak_mib:5.0f} MiB peak"
        )
    ratio, share = (medians[name].seconds / medians[OURS].seconds for name in (PEER, READER))
    print(f"    {ratio:.1f}x the Python consumer, and {share:.0%} of the rate of the one that only reads")
    return medians


def speed(count: int = CLICKS) -> None:
    with MockCluster() as cluster:
        partitions = kafka.fill(cluster, data.file(WORK, data.clicks, count))
        print(f"\n{count:,} messages in {partitions} partitions of a mock cluster; the median of {ROUNDS} rounds")
        race(cluster, count, JOIN_SECONDS)
        medians = race(cluster, count, 0)
    ratio = medians[PEER].seconds / medians[OURS].seconds
    target(f"{ratio:.1f}x the Python consumer, with no wait to join (at least 3x)", ratio >= 3)
    target("within 512 MiB", medians[OURS].peak_mib <= 512)
