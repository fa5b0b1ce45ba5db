"""Topics on librdkafka's mock cluster."""

import ctypes
import time
import uuid
from collections import defaultdict

from confluent_kafka import Consumer, Producer, TopicPartition

from harness.kafka import MockCluster

from .stream import encoded


def settings(options):
    return [part for name, value in options.items() for part in ("-X", f"{name}={value}")]


def member(group=None):
    """A group's options. The mock makes each rebalance last almost a session, so sessions are short."""
    brief = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 300}
    return ["--group", group or uuid.uuid4().hex, *settings(brief)]


class Cluster(MockCluster):
    """`times` has the offset and the timestamp of each message, by topic and partition."""

    def __init__(self):
        super().__init__()
        self.delay_joins(50)
        self.times = defaultdict(list)

    def source(self, topics):
        return f"kafka://{self.address}/{topics}"

    def advertise(self, port):
        self.control("broker_set_host_port", 1, b"127.0.0.1", port)
        self.address = f"127.0.0.1:{port}"


class Topic:
    def __init__(self, cluster, name="events", partitions=1):
        self.cluster, self.name, self.partitions = cluster, name, partitions
        assert cluster.control("topic_create", name.encode(), partitions, 1) == 0

    def __str__(self):
        return self.cluster.source(self.name)

    def put(self, bodies, keys=None, partition=None, options=None, **fields):
        """Deals the bodies out to the partitions, unless one is named. None is a tombstone."""
        options, delivered = options or {}, []
        fields.setdefault("timestamp", time.time_ns() // 10**6)
        producer = Producer({"bootstrap.servers": self.cluster.address, "log_level": 0, **options})
        producer.list_topics(self.name, 60)
        if "transactional.id" in options:
            producer.init_transactions(60)
            producer.begin_transaction()
        for index, (body, key) in enumerate(zip(bodies, keys or [None] * len(bodies), strict=True)):
            value, key = (None if part is None else encoded(part) for part in (body, key))
            place = index % self.partitions if partition is None else partition
            producer.produce(self.name, value, key, place, on_delivery=lambda _, sent: delivered.append(sent), **fields)
        assert producer.flush(60) == 0
        if "transactional.id" in options:
            producer.commit_transaction(60)
        for sent in delivered:
            assert not sent.error(), sent.error()
            self.cluster.times[self.name, sent.partition()].append((sent.offset(), fields["timestamp"]))

    def overflow(self):
        """Pushes out what the first partition held: the mock keeps 5 MiB of each."""
        self.put([{"id": -1, "padding": "x" * 900_000}] * 7, partition=0)

    def trim(self, first):
        """Deletes what the first partition holds before an offset, as retention does."""
        assert self.cluster.control("partition_delete_records", self.name.encode(), 0, ctypes.c_int64(first)) == 0

    def make_anew(self):
        assert self.cluster.control("topic_delete", self.name.encode()) == 0
        assert self.cluster.control("topic_create", self.name.encode(), self.partitions, 1) == 0

    def elect(self):
        """Raises the first partition's leader epoch."""
        assert self.cluster.control("partition_set_leader", self.name.encode(), 0, 1) == 0

    def reported(self, group):
        """The group's offset for each partition."""
        consumer = Consumer({"bootstrap.servers": self.cluster.address, "group.id": group, "log_level": 0})
        found = consumer.committed([TopicPartition(self.name, index) for index in range(self.partitions)], 60)
        consumer.close()
        return [partition.offset for partition in found]
