"""`alluvium ingest kinesis://` and the function's Kinesis trigger, against the Kinesis emulators."""

import contextlib
import gzip
import http.client
import json
import random
import re
import signal
import threading
from collections import Counter
from datetime import UTC, datetime

import pyarrow
import pytest
from deltalake import write_deltalake
from support import servers
from support.changes import change
from support.function import LANDED
from support.program import numbered, wait_until
from support.readers import commits, count, exists, ids, letters, query, rows
from support.stream import Stream, aggregate, encoded, log_delivery, next_second, position
from support.watch import PROMPTLY, stop, while_running

from harness.proxy import LOSE_REPLY, Proxy
from harness.servers import free_port

ON_BOTH = pytest.mark.parametrize("kinesis", ["kinesis_local", "kinesalite"], indirect=True)


@pytest.fixture(scope="session")
def kinesis_local_port(tmp_path_factory):
    with servers.kinesis_local(tmp_path_factory.mktemp("kinesis-local")) as port:
        yield port


@pytest.fixture(scope="session")
def kinesalite_port(tmp_path_factory):
    with servers.kinesalite(tmp_path_factory.mktemp("kinesalite")) as port:
        yield port


@pytest.fixture
def kinesis(alluvium, request):
    """The proxy through which the program reaches Kinesis. That is kinesis-local, unless the test names another."""
    with Proxy(request.getfixturevalue(getattr(request, "param", "kinesis_local") + "_port")) as proxy:
        alluvium.env["AWS_ENDPOINT_URL_KINESIS"] = proxy.url
        yield proxy


@pytest.fixture
def stream(kinesis):
    return Stream(kinesis.upstream)


def test_a_dry_run_reads_past_an_empty_parent_shard(alluvium, table, stream):
    stream.split(0)
    stream.put(numbered(0, 4))
    assert "4 rows would land" in alluvium.run("ingest", stream, table, "--dry-run").stdout
    assert not table.exists()


def refusal(code):
    return 400, json.dumps({"__type": code, "message": "injected"}).encode()


def calls(proxy):
    return Counter(request.kind for request in proxy.requests)


class Producer:
    """Each round writes to the last round's keys and to new ones, so some keys end just after each reshard."""

    def __init__(self, stream):
        self.stream = stream
        self.sent = []

    def send(self):
        start = len(self.sent)
        batch = [{"id": start + number, "key": start // 3 + number % 40} for number in range(60)]
        self.stream.put(batch, [record["key"] for record in batch])
        self.sent += batch

    def check_appended(self, table):
        assert ids(table) == list(range(len(self.sent)))
        landed = [row for commit in commits(table) for row in commit]
        assert sorted(landed, key=lambda row: row["key"]) == sorted(self.sent, key=lambda row: row["key"])

    def check_keyed(self, table):
        assert {row["key"]: row["id"] for row in rows(table)} == {row["key"]: row["id"] for row in self.sent}
        assert count(table) == len({row["key"] for row in self.sent})


@ON_BOTH
def test_live_resharding_with_kills_loses_and_doubles_nothing_and_keeps_order(alluvium, kinesis, stream, tmp_path):
    chance, producer = random.Random(5), Producer(stream)
    appended, keyed = tmp_path / "appended", tmp_path / "keyed"
    command = ["ingest", stream, *PROMPTLY, "--flush-messages", 25, "--max-records-per-fetch", 40]
    commands = [[*command, appended], [*command, keyed, "--key", "key"]]
    workers = [alluvium.start(*command) for command in commands]
    producer.send()
    for reshard, index in [(stream.split, 0), (stream.split, 1), (stream.merge, 0), (stream.merge, 0)]:
        # These processes meet the reshard as they run, and die on one side of it or the other.
        while_running(workers, lambda: count(appended) > len(producer.sent) - 60)
        reshard(index)
        producer.send()
        enough = len(producer.sent) - chance.randrange(20, 70)
        while_running(workers, lambda enough=enough: count(appended) >= enough)
        alluvium.stop_all()
        workers = [alluvium.start(*command) for command in commands]
    last = f"select * from t where id = {producer.sent[-1]['id']}"
    while_running(workers, lambda: count(appended) >= len(producer.sent) and exists(keyed) and len(query(keyed, last)))
    alluvium.stop_all()
    producer.check_appended(appended)
    producer.check_keyed(keyed)


@ON_BOTH
@pytest.mark.parametrize("key", [[], ["--key", "key"]], ids=["appended", "keyed"])
def test_resharding_while_stopped_loses_and_doubles_nothing_and_keeps_order(alluvium, kinesis, stream, table, key):
    producer = Producer(stream)
    command = [stream, table, "--drain", "--flush-messages", 25, "--max-records-per-fetch", 40, *key]
    producer.send()
    alluvium.ingest(*command)
    for reshard, index in [(stream.split, 0), (stream.split, 1), (stream.merge, 0)]:
        producer.send()
        reshard(index)
    producer.send()
    for _ in range(3):
        version = len(list(table.glob("_delta_log/*.json"))) + 1
        worker = alluvium.start("ingest", *command)
        entry = table / "_delta_log" / f"{version:020}.json"
        wait_until(lambda entry=entry, worker=worker: entry.exists() or worker.poll() is not None)
        worker.kill()
        assert worker.wait() in (0, -signal.SIGKILL), worker.stderr.read().decode()
    alluvium.ingest(*command)
    (producer.check_keyed if key else producer.check_appended)(table)
    assert alluvium.ingest(*command)["messages"] == 0


@ON_BOTH
def test_drain_reads_past_full_replies_and_goes_on_where_it_stopped(alluvium, kinesis, stream, table):
    stream.put(numbered(0, 30))
    report = alluvium.ingest(stream, table, "--drain", "--from", "earliest", "--max-records-per-fetch", 10)
    counted = {name.title().replace("_", ""): number for name, number in report["requests"]["kinesis"].items()}
    assert (ids(table), Counter(counted)) == (list(range(30)), calls(kinesis))
    stream.put(numbered(30, 35))
    assert alluvium.ingest(stream, table, "--drain")["messages"] == 5
    assert ids(table) == list(range(35))


def test_a_stream_may_be_named_by_arn_and_keeps_its_positions(alluvium, stream, table):
    for number, address in enumerate([stream, stream.arn]):
        stream.put([{"id": number}])
        alluvium.ingest(address, table, "--drain")
    assert ids(table) == [0, 1]


def test_latest_is_kept_as_a_time_so_a_restart_skips_nothing(alluvium, kinesis, table):
    # Not on kinesalite, which never answers AT_TIMESTAMP unless the shard has a later record.
    stream = Stream(kinesis.upstream, shards=2)
    stream.put(numbered(-10, 0))
    next_second()
    worker = alluvium.start("ingest", stream, table, "--from", "latest", *PROMPTLY)
    while_running([worker], lambda: calls(kinesis)["GetRecords"])
    next_second()
    stream.put(numbered(0, 5), shard=0)
    while_running([worker], lambda: count(table))
    alluvium.stop_all()
    stream.put(numbered(5, 10), shard=1)
    next_second()
    alluvium.ingest(stream, table, "--from", "latest", "--drain")
    assert ids(table) == list(range(10))


def test_from_and_until_bound_it_by_arrival_time(alluvium, stream, table):
    times = []
    for start in (0, 10):
        stream.put(numbered(start, start + 10))
        times.append(next_second())
    stream.put(numbered(20, 30))
    alluvium.ingest(stream, table, "--from", times[0], "--until", times[1])
    assert ids(table) == list(range(10, 20))
    alluvium.ingest(stream, table, "--drain", "--from", "earliest")
    assert ids(table) == list(range(10, 30))


@pytest.mark.parametrize("by_stream", [False, True], ids=["shards", "streams"])
def test_another_job_hands_over_through_a_file_with_no_gap_or_overlap(alluvium, kinesis, table, tmp_path, by_stream):
    stream = Stream(kinesis.upstream, shards=2)
    finished, midway = stream.put(numbered(0, 10), shard=0), stream.put(numbered(10, 20), shard=1)
    stream.split(0)
    stream.put(numbered(20, 30), shard=0)
    write_deltalake(table, pyarrow.table({"id": range(14)}))
    positions = dict.fromkeys(position(finished[-1]), "SHARD_END") | position(midway[3])
    (tmp_path / "positions.json").write_text(json.dumps({stream.name: positions} if by_stream else positions))
    for _ in range(2):
        alluvium.ingest(stream, table, "--drain", "--from", "@positions.json")
        assert ids(table) == list(range(30))


@pytest.mark.parametrize("mistake", ["still open", "cannot be found"])
def test_a_wrong_file_of_positions_is_refused_and_can_be_corrected(alluvium, kinesis, table, tmp_path, mistake):
    stream = Stream(kinesis.upstream, shards=2)
    right = position(stream.put(numbered(0, 2), shard=0)[0]) | position(stream.put(numbered(2, 4), shard=1)[0])
    values = ["SHARD_END"] * 2 if mistake == "still open" else reversed(right.values())
    (tmp_path / "positions.json").write_text(json.dumps(dict(zip(right, values, strict=True))))
    assert mistake in alluvium.ingest(stream, table, "--drain", "--from", "@positions.json", code=1)["log"]
    (tmp_path / "positions.json").write_text(json.dumps(right))
    alluvium.ingest(stream, table, "--drain", "--from", "@positions.json")
    assert ids(table) == [1, 3]


def test_a_table_with_rows_and_no_positions_needs_from(alluvium, stream, table):
    write_deltalake(table, pyarrow.table({"id": [0]}))
    stream.put(numbered(1, 3))
    assert "--from" in alluvium.ingest(stream, table, "--drain", code=1)["log"]
    assert ids(table) == [0]
    alluvium.ingest(stream, table, "--drain", "--from", "earliest")
    stream.put(numbered(3, 5))
    alluvium.ingest(stream, table, "--drain")
    assert ids(table) == list(range(5))


def test_two_streams_feed_one_table_or_a_table_each(alluvium, kinesis, stream, table, tmp_path):
    other = Stream(kinesis.upstream)
    for start in (0, 5):
        stream.put(numbered(start, start + 5))
        other.put(numbered(start + 10, start + 15))
        for target in (table, "lake/{topic}"):
            alluvium.ingest(f"{stream},{other.name}", target, "--drain")
    assert ids(table) == list(range(20))
    assert [ids(tmp_path / "lake" / each.name) for each in (stream, other)] == [list(range(10)), list(range(10, 20))]


@ON_BOTH
def test_a_stream_made_anew_stops_it_until_it_is_told_to_continue(alluvium, kinesis, stream, table):
    stream.put(numbered(0, 10))
    alluvium.ingest(stream, table, "--drain")
    stream.make_anew()
    stream.put(numbered(10, 15))
    assert "--on-data-loss" in alluvium.ingest(stream, table, "--drain", code=1)["log"]
    assert count(table) == 10
    alluvium.ingest(stream, table, "--drain", "--on-data-loss", "continue")
    stream.put(numbered(15, 20))
    alluvium.ingest(stream, table, "--drain")
    assert ids(table) == list(range(20))


def test_aggregates_and_gzip_are_unpacked(alluvium, stream, table):
    zipped = [gzip.compress(encoded({"id": number})) for number in (201, 202)]
    stream.put([{"id": 0}, aggregate(numbered(1, 201)), zipped[0], aggregate([zipped[1], "broken", {"id": 203}])])
    alluvium.ingest(stream, table, "--drain")
    assert (ids(table), [letter["bytes"] for letter in letters(table)]) == (list(range(204)), [b"broken"])


def test_an_aggregates_parts_share_one_limit_on_records(alluvium, stream, table):
    part = gzip.compress(b'{"id":1}' * 120_000)
    stream.put([aggregate([part, part]), part])
    assert alluvium.ingest(stream, table, "--drain")["rows"] == 240_000
    [letter] = letters(table)
    assert "so many records" in letter["error"] and letter["bytes"] == gzip.decompress(part)


def test_an_aggregate_with_a_wrong_checksum_is_an_ordinary_record(alluvium, stream, table, tmp_path):
    spoiled = aggregate(numbered(1, 3))[:-16] + bytes(16)
    stream.put([{"id": 0}, spoiled])
    assert alluvium.ingest(stream, table, "--drain")["dead_letters"]
    assert ids(table) == [0]
    alluvium.ingest(stream, "raw", "--drain", "--format", "raw")
    assert [spoiled in row.values() for row in commits(tmp_path / "raw")[0]] == [False, True]


def test_flush_messages_never_splits_an_aggregate(alluvium, stream, table):
    stream.put([aggregate(numbered(start, start + 7)) for start in range(0, 42, 7)])
    alluvium.ingest(stream, table, "--drain", "--flush-messages", 10)
    assert ids(table) == list(range(42))
    assert {len(commit) for commit in commits(table)} <= {7, 14}


def test_cloudwatch_logs_give_a_row_for_each_event(alluvium, stream, table):
    events = [{"id": f"{number:056}", "timestamp": 1767225600000 + number, "message": "GET /"} for number in range(3)]
    probe = log_delivery([{"id": "", "timestamp": 1767225600000, "message": "probe"}], "CONTROL_MESSAGE")
    stream.put([probe, log_delivery(events[:2]), log_delivery(events[2:]), probe])
    assert alluvium.ingest(stream, table, "--drain", "--envelope", "cloudwatch-logs")["dead_letters"] == 0
    origin = {"owner": "000000000000", "logGroup": "/shop/api", "logStream": "web-1"}
    times = [{"timestamp": datetime(2026, 1, 1, 0, 0, 0, 1000 * number, UTC)} for number in range(3)]
    assert rows(table) == [event | time | origin for event, time in zip(events, times, strict=True)]


@pytest.mark.parametrize("is_packed", [False, True], ids=["plain", "aggregated"])
def test_debezium_servers_key_is_the_partition_key(alluvium, stream, table, is_packed):
    steps = [("c", 1, "a"), ("c", 2, "a"), ("c", 3, "a"), ("u", 1, "b"), ("d", 2, None)]
    events = [change(op, {"id": id, "v": v}, lsn) for lsn, (op, id, v) in enumerate(steps, 1)]
    # Debezium Server sends a tombstone as an empty record.
    values, keys = [event["value"] for event in events] + [b""], [event["key"] for event in [*events, events[-1]]]
    stream.put(*([[aggregate(values, keys)]] if is_packed else [values, keys]))
    assert alluvium.ingest(stream, table, "--drain", "--cdc", "debezium")["dead_letters"] == 0
    assert [(row["id"], row["v"]) for row in rows(table)] == [(1, "b"), (3, "a")]


def test_two_processes_share_a_stream_and_a_child_waits_for_the_others_parent(alluvium, kinesis, table, tmp_path):
    stream = Stream(kinesis.upstream, shards=2)
    producer = Producer(stream)
    producer.send()
    stream.split(1)
    stream.split(0)
    producer.send()
    workers = []
    for index in (0, 1):
        options = ["--shards", f"{index}/2", "--from", "earliest", "--report", f"{index}.json", *PROMPTLY]
        workers.append(alluvium.start("ingest", stream, table, *options))
        # Alone, the first has time to read on into shards that it must not.
        while_running(workers, lambda: count(table) and calls(kinesis)["GetRecords"] >= 4)
    while_running(workers, lambda: count(table) >= len(producer.sent))
    for worker in workers:
        stop(worker)
    producer.check_appended(table)
    shares = [json.loads((tmp_path / f"{index}.json").read_text())["messages"] for index in (0, 1)]
    assert all(shares) and sum(shares) == len(producer.sent)


def test_two_processes_on_one_shard_double_nothing(alluvium, s3, stream, remote):
    stream.put(numbered(0, 1))
    alluvium.ingest(stream, remote, "--drain")
    stream.put(numbered(1, 100))
    racing, both = [], threading.Event()

    def race(request):
        if request.is_commit:
            racing.append(request)
            both.set() if len(racing) > 1 else both.wait()

    s3.fault = race
    workers = [alluvium.start("ingest", stream, remote, "--drain", "--flush-messages", size) for size in (20, 33)]
    for worker in workers:
        assert worker.wait(120) == 0, worker.stderr.read().decode()
    assert ids(remote) == list(range(100))


def test_max_records_per_shard_bounds_each_commit(alluvium, kinesis, table):
    stream = Stream(kinesis.upstream, shards=2)
    stream.put(numbered(0, 35, shard=0), shard=0)
    stream.put(numbered(35, 50, shard=1), shard=1)
    alluvium.ingest(stream, table, "--drain", "--max-records-per-shard", 10)
    assert ids(table) == list(range(50))
    assert max(max(Counter(row["shard"] for row in commit).values()) for commit in commits(table)) == 10


def test_throttles_faults_and_expired_iterators_do_not_stop_it(alluvium, kinesis, stream, table):
    stream.put(numbered(0, 20))
    throttled, expired = refusal("ProvisionedThroughputExceededException"), refusal("ExpiredIteratorException")
    faults = iter([None, expired, throttled, None, 503, LOSE_REPLY])
    kinesis.fault = lambda request: next(faults, None) if request.kind == "GetRecords" else None
    alluvium.ingest(stream, table, "--drain", "--max-records-per-fetch", 7)
    assert ids(table) == list(range(20))


def test_a_missing_stream_is_named(alluvium, kinesis, table):
    said = alluvium.run("ingest", "kinesis://nowhere", table, code=1).stderr
    assert "nowhere" in said and "does not exist" in said


@pytest.mark.parametrize("mode", ["--drain", "--check"])
@pytest.mark.parametrize("action", ["DescribeStreamSummary", "ListShards", "GetShardIterator", "GetRecords"])
def test_a_refused_call_names_the_permission(alluvium, kinesis, stream, table, action, mode):
    kinesis.fault = lambda request: refusal("AccessDeniedException") if request.kind == action else None
    assert f"kinesis:{action}" in alluvium.run("ingest", stream, table, mode, code=1).stderr


def test_check_lands_nothing(alluvium, stream, table):
    stream.put(numbered(0, 3))
    assert stream.name in alluvium.run("ingest", stream, table, "--check").stdout
    assert not exists(table)


def test_fan_out_registers_a_consumer_and_then_reuses_it(alluvium, ministack_port, table):
    # A subscription's reply has no end, so it cannot pass through the proxy.
    alluvium.env["AWS_ENDPOINT_URL_KINESIS"] = f"http://127.0.0.1:{ministack_port}"
    stream = Stream(ministack_port, shards=2)
    stream.put(numbered(0, 20))
    worker = alluvium.start("ingest", stream, table, "--fan-out", "lake", *PROMPTLY)
    while_running([worker], lambda: count(table) >= 20)
    stream.put(numbered(20, 40))
    while_running([worker], lambda: count(table) >= 40)
    stop(worker)
    stream.put(numbered(40, 60))
    requests = alluvium.ingest(stream, table, "--fan-out", "lake", "--drain")["requests"]["kinesis"]
    assert ids(table) == list(range(60)) and requests["subscribe_to_shard"] >= 2
    consumers = stream.client.list_stream_consumers(StreamARN=stream.arn)["Consumers"]
    assert [consumer["ConsumerName"] for consumer in consumers] == ["lake"]


def test_with_s3_stalled_fetch_lag_stays_near_zero_while_commit_lag_grows(alluvium, kinesis, s3, stream, remote):
    port, flowing = free_port(), threading.Event()

    def get(path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            assert reply.status == 200
            return reply.read().decode()

    def metrics():
        found = re.findall(r'^alluvium_(\w+)\{pipeline="default"\} (\S+)$', get("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in found}

    def when(condition):
        return while_running([worker], lambda: condition(found := metrics()) and found)

    stream.put(numbered(0, 10))
    kinesis.once(
        lambda request: request.kind == "GetRecords", lambda: refusal("ProvisionedThroughputExceededException")
    )
    # One flush is stalled, the next is read ahead, and the third waits in the buffer.
    options = ["--metrics", f"127.0.0.1:{port}", "--flush-messages", "10"]
    worker = alluvium.start("ingest", stream, remote, *options, *PROMPTLY)
    while_running([worker], lambda: count(remote) == 10)
    get("/healthz")
    s3.fault = lambda request: (flowing.wait(), None)[1]
    for step in (1, 2, 3):
        stream.put(numbered(10 * step, 10 * step + 10))
        stalled = when(lambda found, step=step: found["commit_lag_seconds"] > step and found["fetch_lag_seconds"] < 1)
    assert (count(remote), stalled["throttles_total"]) == (10, 1) and stalled["buffer_bytes"] > 0
    flowing.set()
    when(lambda found: count(remote) >= 40 and found["commit_lag_seconds"] < 1 and found["buffer_bytes"] == 0)
    assert ids(remote) == list(range(40))


def test_a_trigger_lands_once_through_retries_and_bisected_batches(function, kinesis, s3, stream, remote):
    records = stream.put([*numbered(0, 10), aggregate(numbered(10, 20)), "broken", *numbered(20, 28)])
    first, second = function(DELTA_TABLE_URI=remote), function(DELTA_TABLE_URI=remote)
    s3.once(lambda request: request.is_commit, lambda: (first.kill_runtime(), LOSE_REPLY)[1])
    assert first.invoke({"Records": records[:16]}) != LANDED
    wait_until(lambda: count(remote) == 24)
    for batch in (records[:8], records[8:16], records[12:], records):
        assert second.invoke({"Records": batch}) == LANDED
    assert (ids(remote), len(letters(remote)), kinesis.requests) == (list(range(28)), 1, [])


def test_a_triggers_batches_may_overtake_and_overlap_each_other(function, kinesis, table):
    stream = Stream(kinesis.upstream, shards=2)
    records, others = stream.put(numbered(0, 30), shard=0), stream.put(numbered(30, 40), shard=1)
    instances = [function(DELTA_TABLE_URI=table) for _ in range(2)]
    for turn, batch in enumerate([records[20:], others, records[0:20:2], records[5:25], records[:10], others]):
        assert instances[turn % 2].invoke({"Records": batch}) == LANDED
    assert ids(table) == list(range(40))


def test_one_function_takes_both_triggers_as_the_template_sets_it_up(function, queue, stream, table):
    instance = function(DELTA_TABLE_URI=table, BUFFER_MORE_QUEUE_URL=queue.url)
    queue.send(numbered(0, 5))
    assert instance.invoke(queue.trigger(5)) == LANDED
    assert instance.invoke({"Records": stream.put(numbered(5, 10))}) == LANDED
    assert ids(table) == list(range(10))
