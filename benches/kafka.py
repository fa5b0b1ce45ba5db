"""A topic on the mock cluster, with a message for each line of a file."""

from pathlib import Path

from confluent_kafka import Consumer, Producer, TopicPartition
from measure import MIB

from harness.kafka import MockCluster

TOPIC = "clicks"
# The mock keeps 5 MiB of a partition, framing included.
PARTITION_BYTES = 4 * MIB


def fill(cluster: MockCluster, bodies: Path) -> int:
    """Gives the number of partitions."""
    lines, partitions = bodies.read_bytes().splitlines(), bodies.stat().st_size // PARTITION_BYTES + 1
    cluster.control("topic_create", TOPIC.encode(), partitions, 1)
    producer = Producer({"bootstrap.servers": cluster.address, "linger.ms": 1000})
    for partition in range(partitions):
        for line in lines[partition::partitions]:
            producer.produce(TOPIC, line, partition=partition)
        producer.flush()
    consumer = Consumer({"bootstrap.servers": cluster.address, "group.id": "audit"})
    spans = [consumer.get_watermark_offsets(TopicPartition(TOPIC, index)) for index in range(partitions)]
    consumer.close()
    if (held := sum(high - low for low, high in spans)) != len(lines):
        raise SystemExit(f"the mock cluster holds {held} messages, not {len(lines)}")
    return partitions
