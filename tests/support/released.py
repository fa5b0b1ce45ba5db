"""Writes the tables that stand for a stored format, and replays the sources that they were read from.

From tests/, `python -m support.released data/format-N` writes them. Once released, a folder never changes.
"""

import base64
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from harness.proxy import Proxy

from .changes import TOAST, change, document
from .function import LANDED, Function
from .kafka import Cluster, Topic, member
from .log import commit
from .program import Program, lines, numbered
from .readers import actions

# Before any release, so that the tables' commits come after it.
LONG_AGO = 1_767_225_600
CDC = ["--cdc", "debezium", "--envelope", "keyed", "--delete-retention", "100years"]
FILE = lines(numbered(0, 4, at="2026-01-01T10:00:00Z"))
LARGE = "x" * 2000
DOCUMENT_IDS = [{"$oid": "65a000000000000000000001"}, "text", 7, 1e21, {"a": 0.5}]


def sqs_event(numbers):
    times = dict.fromkeys(["SentTimestamp", "ApproximateFirstReceiveTimestamp"], str(LONG_AGO * 1000))
    return {"Records": [{"messageId": f"m{n}", "body": json.dumps({"id": n}), "attributes": times} for n in numbers]}


def read_stream(alluvium, table, records):
    """An emulator's streams are new each time, and so have other positions. This one is always the same."""
    first = 49_590_338_271_490_256_608_559_692_538_361_571_095_921_575_989_136_588_898

    def record(number):
        data = base64.b64encode(json.dumps({"id": number}).encode()).decode()
        times = {"ApproximateArrivalTimestamp": LONG_AGO + number}
        return {"SequenceNumber": str(first + number), "Data": data, "PartitionKey": "k", **times}

    def answer(request):
        asked = json.loads(request.body)
        after = asked.get("ShardIteratorType") == "AFTER_SEQUENCE_NUMBER"
        summary = {"StreamStatus": "ACTIVE", "RetentionPeriodHours": 24, "StreamCreationTimestamp": LONG_AGO}
        reply = {
            "DescribeStreamSummary": {"StreamDescriptionSummary": summary},
            "ListShards": {"Shards": [{"ShardId": "shardId-000000000000"}]},
            "GetShardIterator": {"ShardIterator": str(int(asked.get("StartingSequenceNumber", first)) - first + after)},
            "GetRecords": {
                "Records": [record(number) for number in range(int(asked.get("ShardIterator", 0)), records)],
                "NextShardIterator": str(records),
                "MillisBehindLatest": 0,
            },
        }
        return 200, json.dumps(reply[request.kind]).encode()

    with Proxy(9) as kinesis:
        kinesis.fault = answer
        return alluvium.ingest("kinesis://events", table, "--drain", env={"AWS_ENDPOINT_URL_KINESIS": kinesis.url})


def read_topic(alluvium, table, records):
    with Cluster() as cluster:
        topic = Topic(cluster, partitions=2)
        topic.put(numbered(0, records), timestamp=LONG_AGO * 1000)
        return alluvium.ingest(topic, table, "--drain", *member())


def checkpoint_at(table, version):
    """Commits a new checkpoint interval, as another engine might."""
    metadata = actions(table, "metaData")[-1]
    metadata["configuration"]["delta.checkpointInterval"] = str(version)
    commit(table, {"metaData": metadata})


def write(alluvium, folder):
    source = alluvium.folder / "events.jsonl"
    source.write_bytes(FILE[: len(FILE) // 2])
    alluvium.ingest(source, folder / "append", "--partition-by", "day=date(at)")
    checkpoint_at(folder / "append", 2)
    source.write_bytes(FILE)
    os.utime(source, (LONG_AGO, LONG_AGO))
    alluvium.ingest(source, folder / "append")
    source.unlink()

    function = Function(alluvium, DELTA_TABLE_URI=folder / "sqs")
    assert [function.invoke(sqs_event(numbers)) for numbers in (range(3), range(3, 1005))] == [LANDED] * 2
    function.stop()

    read_stream(alluvium, folder / "kinesis", 4)
    read_topic(alluvium, folder / "kafka", 4)

    created = [change("c", {"id": id, "text": f"row {id}"}, 20 + id) for id in range(1, 6)]
    alluvium.land([change("t", None, 10), *created], folder / "keyed", *CDC)
    checkpoint_at(folder / "keyed", 3)
    made_and_deleted = [change("c", {"id": 6, "text": LARGE}, 50), change("d", {"id": 6}, 51)]
    for events in ([change("d", {"id": 2}, 30)], [change("u", {"id": 1, "text": "new"}, 40)], made_and_deleted):
        alluvium.land(events, folder / "keyed", *CDC)
    alluvium.land([change("d", {"id": 3}, 60), change("u", {"id": 9, "text": TOAST}, 61)], folder / "keyed", *CDC)

    documents = [document("c", id, after={"_id": id, "n": 1}) for id in DOCUMENT_IDS]
    alluvium.land(documents, folder / "documents", *CDC)

    strict = ["--schema", "id long", "--schema-changes", "reject"]
    alluvium.land([{"id": 0}], folder / "letters", *strict)
    alluvium.land([{"id": 1}, {"id": 2, "late": True}, "junk"], folder / "letters", *strict)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="alluvium-") as name:
        write(Program(Path(name)), Path(name, "lake"))
        shutil.copytree(Path(name, "lake"), sys.argv[1])
