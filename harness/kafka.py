"""librdkafka's mock cluster. It runs on a thread of this process, and listens on 127.0.0.1 only."""

import ctypes
from typing import Self

from confluent_kafka import cimpl

# confluent-kafka has no bindings for the mock's controls, but the library that it loads has them.
LIBRARY = ctypes.CDLL(cimpl.__file__)
for maker in (LIBRARY.rd_kafka_conf_new, LIBRARY.rd_kafka_new, LIBRARY.rd_kafka_mock_cluster_new):
    maker.restype = ctypes.c_void_p
LIBRARY.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p


class MockCluster:
    """One broker."""

    def __init__(self) -> None:
        quiet, error = ctypes.c_void_p(LIBRARY.rd_kafka_conf_new()), ctypes.create_string_buffer(512)
        LIBRARY.rd_kafka_conf_set(quiet, b"log_level", b"3", error, len(error))
        self.owner = ctypes.c_void_p(LIBRARY.rd_kafka_new(0, quiet, error, len(error)))
        self.handle = ctypes.c_void_p(LIBRARY.rd_kafka_mock_cluster_new(self.owner, 1))
        self.address: str = LIBRARY.rd_kafka_mock_cluster_bootstraps(self.handle).decode()
        host, port = self.address.split(":")
        assert host == "127.0.0.1"
        self.port = int(port)

    def control(self, name: str, *arguments: object) -> int:
        return int(getattr(LIBRARY, f"rd_kafka_mock_{name}")(self.handle, *arguments))

    def delay_joins(self, millis: int) -> None:
        """How long a new group waits for more members: a broker's `group.initial.rebalance.delay.ms`."""
        self.control("group_initial_rebalance_delay_ms", max(1, millis))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.control("cluster_destroy")
        LIBRARY.rd_kafka_destroy(self.owner)
