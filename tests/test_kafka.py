"""`alluvium ingest kafka://`, against librdkafka's mock cluster."""

import base64
import gzip
import json
import signal
import threading
from datetime import UTC, date, datetime
from functools import partial
from urllib.parse import parse_qsl, urlsplit

import pyarrow
import pytest
from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from deltalake import CommitProperties, Transaction, write_deltalake
from support import captures
from support.gateway import FETCH, HEARTBEAT, JOIN, LEAVE, Gateway, bearer, certify, plain, scram, tls
from support.kafka import Topic, member, settings
from support.program import numbered
from support.readers import count, delta, exists, ids, letters, query, rows
from support.stream import encoded, next_second
from support.watch import PROMPTLY, metrics, stop, while_running

from harness.servers import KEYS, free_port

PASSWORD = "hunter2-s3cret"
NEW_YEAR_MS = 1767225600000


@pytest.fixture
def topic(cluster):
    return Topic(cluster, partitions=4)


@pytest.fixture
def gateway(cluster):
    with Gateway(cluster) as gateway:
        yield gateway


@pytest.fixture
def drain(alluvium):
    return lambda *args, group=None, **options: alluvium.ingest(*args, "--drain", *member(group), **options)


@pytest.fixture(scope="session")
def identity(tmp_path_factory):
    return certify(tmp_path_factory.mktemp("tls"), "broker")


@pytest.mark.parametrize("key", [[], ["--key", "id"]], ids=["appended", "keyed"])
def test_members_join_leave_and_are_killed_and_nothing_is_lost_or_doubled(alluvium, topic, table, key):
    sent = []

    def join(name):
        options = [*member("lake"), *PROMPTLY, "--flush-messages", 15, "--transform", f"member: '{name}'"]
        return alluvium.start("ingest", topic, table, *options, *key)

    def send():
        batch = numbered(len(sent), len(sent) + 20)
        topic.put(batch)
        sent.extend(batch)

    def feed_until_each_lands(**workers):
        start = len(sent)

        def has_each_landed():
            send()
            recent = f"select distinct member from t where id >= {start}"
            return count(table) and set(workers) <= set(query(table, recent)["member"].to_pylist())

        while_running(workers.values(), has_each_landed)

    a = join("a")
    feed_until_each_lands(a=a)
    b = join("b")
    feed_until_each_lands(a=a, b=b)
    send()
    a.kill()
    c = join("c")
    feed_until_each_lands(b=b, c=c)
    send()
    stop(b)
    send()
    while_running([c], lambda: count(table) >= len(sent))
    stop(c)
    assert ids(table) == list(range(len(sent)))
    assert topic.reported("lake") == [len(sent) // 4] * 4


def test_a_stopped_members_stale_commit_is_fenced(alluvium, drain, s3, topic, remote):
    topic.put(numbered(0, 4))
    drain(topic, remote)
    topic.put(numbered(4, 40))
    command, is_stopped = ["ingest", topic, remote, *member("lake"), *PROMPTLY], threading.Event()
    s3.once(lambda request: request.is_commit, lambda: (stale.send_signal(signal.SIGSTOP), is_stopped.set(), 503)[2])
    stale = alluvium.start(*command)
    while_running([stale], is_stopped.is_set)
    topic.put(numbered(40, 60))
    fresh = alluvium.start(*command)
    while_running([fresh], lambda: count(remote) >= 60)
    stop(fresh)
    stale.send_signal(signal.SIGCONT)
    topic.put(numbered(60, 80))
    while_running([stale], lambda: count(remote) >= 80)
    stop(stale)
    assert ids(remote) == list(range(80))


def test_a_rebalance_keeps_buffers_and_a_shutdown_flushes_them(alluvium, gateway, topic, table):
    topic.put(numbered(0, 40))
    command = ["ingest", topic, table, *member("lake"), "--from", "earliest"]
    first = alluvium.start(*command, "--flush-interval", "1h")
    while_running([first], lambda: len(gateway.served) == 40)
    second = alluvium.start(*command, *PROMPTLY)
    while_running([first, second], lambda: count(table) >= 20)
    heartbeats = gateway.calls[HEARTBEAT]
    while_running([first, second], lambda: gateway.calls[HEARTBEAT] > heartbeats + 6)
    assert list(gateway.served.values()).count(1) >= 20
    stop(first)
    assert ids(table) == list(range(40))
    stop(second)
    assert ids(table) == list(range(40))


def test_a_slow_commit_keeps_its_membership_and_shows_in_the_commit_lag(alluvium, gateway, s3, topic, remote):
    port, flowing = free_port(), threading.Event()

    def when(condition):
        return while_running([worker], lambda: condition(metrics(port)))

    topic.put(numbered(0, 10))
    options = [*member("lake"), "-X", "max.poll.interval.ms=3000", "--metrics", f"127.0.0.1:{port}", *PROMPTLY]
    worker = alluvium.start("ingest", topic, remote, *options)
    while_running([worker], lambda: count(remote) == 10)
    while_running([worker], lambda: sum(topic.reported("lake")) == 10)
    joins = gateway.calls[JOIN]
    s3.fault = lambda request: (flowing.wait(), None)[1]
    for step in range(1, 6):
        topic.put(numbered(10 * step, 10 * step + 10))
        when(lambda found, step=step: found["commit_lag_seconds"] > step and found["fetch_lag_seconds"] < 1)
    assert sum(topic.reported("lake")) == count(remote) == 10
    flowing.set()
    when(lambda found: count(remote) >= 60 and found["commit_lag_seconds"] < 1)
    assert (ids(remote), gateway.calls[JOIN], gateway.calls[LEAVE]) == (list(range(60)), joins, 0)


@pytest.mark.parametrize("capture", captures.OPTIONS)
def test_a_capture_gives_the_databases_dump(drain, cluster, tmp_path, capture):
    events = captures.events(capture)
    Topic(cluster, "unrelated").put(["broken"])
    topics = [Topic(cluster, name, 2) for name in {event["topic"] for event in events}]
    for part in (events[: len(events) // 2], events[len(events) // 2 :]):
        for index, topic in enumerate(topics):
            own = [event for event in part if event["topic"] == topic.name]
            topic.put([event["value"] for event in own], [event["key"] for event in own], partition=index % 2)
        options = ["--cdc", "debezium", *captures.OPTIONS[capture]]
        drain(cluster.source("^(pg|mongo)[.].*"), "lake/{table}", *options)
    captures.check(capture, tmp_path / "lake")


def test_two_topics_feed_one_table_or_a_table_each(drain, cluster, topic, table, tmp_path):
    other = Topic(cluster, "other")
    for start in (0, 5):
        topic.put(numbered(start, start + 5))
        other.put(numbered(start + 10, start + 15))
        for target in (table, "lake/{topic}"):
            drain(f"{topic},other", target)
    assert ids(table) == list(range(20))
    assert [ids(tmp_path / "lake" / name) for name in ("events", "other")] == [list(range(10)), list(range(10, 20))]


PATTERNS = {
    r"^t\d+$": ["t1", "t22"],
    r"^(?i)t\d$": ["t1", "T3"],
    r"^(?:t|u)[\w-]*?\d{2}$": ["t22", "u-a_44"],
    r"^t[^\d]": ["td", "t.x"],
    r"^t\.x|_4": ["t.x", "u-a_44"],
    r"^t[[:digit:]]{1,300}(é|)$": ["t1", "t22"],
    r"^\w\b": ["t.x", "u-a_44"],
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_reads_the_topics_that_check_counts(alluvium, drain, cluster, table, pattern):
    names = ["t1", "t22", "T3", "td", "t.x", "u-a_44"]
    for index, name in enumerate(names):
        Topic(cluster, name).put([{"id": index}])
    assert "has 2 partitions" in alluvium.run("ingest", cluster.source(pattern), table, "--check").stdout
    drain(cluster.source(pattern), table)
    assert [names[id] for id in ids(table)] == PATTERNS[pattern]


@pytest.mark.parametrize(("pattern", "cure"), [("^t[éa]", "in ASCII"), ("^(t{99}){99}", "in place of its counts")])
def test_a_pattern_that_the_client_cannot_take_is_refused_by_check_too(alluvium, cluster, table, pattern, cure):
    for option in ("--check", "--drain"):
        assert cure in alluvium.run("ingest", cluster.source(pattern), table, option, code=1).stderr


def test_every_codec_is_read_with_the_default_options(alluvium, topic, table):
    for index, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        topic.put(numbered(20 * index, 20 * index + 20, text="squeeze " * 50), options={"compression.type": codec})
    topic.put([gzip.compress(encoded({"id": 100}))])
    alluvium.ingest(topic, table, "--drain")
    assert ids(table) == list(range(101))


def test_headers_keys_and_tombstones_reach_the_decoder(drain, cluster, table, tmp_path):
    topic = Topic(cluster)
    values = [*numbered(1, 4, v="old"), {"id": 1, "v": "new"}, None, "broken"]
    topic.put(values, [{"id": id} for id in (1, 2, 3, 1, 2, 9)], headers={"trace": "abc"}, timestamp=NEW_YEAR_MS)
    drain(topic, table, "--key", "id")
    assert [(row["id"], row["v"]) for row in rows(table)] == [(1, "new"), (3, "old")]
    assert [(letter["bytes"], letter["topic"]) for letter in letters(table)] == [(b"broken", "events")]
    assert drain(topic, "appended", "--metadata")["dead_letters"] == 1
    assert ids(tmp_path / "appended") == [1, 1, 2, 3]
    origin = rows(tmp_path / "appended")[0]["_source"]
    assert (origin["attributes"], origin["arrived"]) == ({"trace": "abc"}, datetime(2026, 1, 1, tzinfo=UTC))


def test_drain_ends_at_transaction_markers_and_empty_partitions_and_tells_the_group(drain, topic, table):
    for start in (0, 5):
        for first, last in [(start, start + 2), (start + 2, start + 5)]:
            topic.put(numbered(first, last), partition=0, options={"transactional.id": "writer"})
        assert drain(topic, table, group=f"lake-{start}")["messages"] == 5
    assert ids(table) == list(range(10))
    # The last message is at 12, and its marker at 13.
    assert topic.reported("lake-5")[0] == 14
    assert drain(topic, table)["messages"] == 0


def test_the_table_says_where_to_start_whatever_the_group_holds(drain, topic, table, tmp_path):
    topic.put(numbered(0, 8))
    drain(topic, table, group="lake")
    assert topic.reported("lake") == [2] * 4
    drain(topic, "another", group="lake")
    assert ids(tmp_path / "another") == list(range(8))


def test_latest_skips_the_past_and_a_restart_skips_nothing(alluvium, drain, gateway, topic, table):
    topic.put(numbered(-8, 0))
    next_second()
    worker = alluvium.start("ingest", topic, table, "--from", "latest", *member(), *PROMPTLY)
    while_running([worker], lambda: gateway.calls[FETCH])
    topic.put(numbered(0, 5), partition=0)
    while_running([worker], lambda: count(table))
    alluvium.stop_all()
    topic.put(numbered(5, 10), partition=1)
    next_second()
    drain(topic, table, "--from", "latest")
    assert ids(table) == list(range(10))


def test_from_and_until_bound_it_by_timestamp(alluvium, drain, gateway, topic, table):
    topic.put(numbered(-4, 0), timestamp=NEW_YEAR_MS - 1000)
    for hour in range(3):
        # The last partition has nothing so late, and the one before it nothing later.
        for partition in range(3 if hour < 2 else 2):
            topic.put([{"id": hour * 3 + partition}], partition=partition, timestamp=NEW_YEAR_MS + hour * 3_600_000)
    bounds = ["--from", "2026-01-01T00:30:00Z", "--until", "2026-01-01T01:30:00Z"]
    alluvium.ingest(topic, table, *member(), *bounds)
    assert ids(table) == [3, 4, 5]
    drain(topic, table, *bounds[:2])
    assert ids(table) == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("by_topic", [False, True], ids=["partitions", "topics"])
def test_another_job_hands_over_through_a_file(drain, cluster, table, tmp_path, by_topic):
    topic = Topic(cluster, partitions=2)
    topic.put(numbered(0, 10))
    write_deltalake(table, pyarrow.table({"id": [0, 1, 3]}))
    assert "--from" in drain(topic, table, code=1)["log"]
    positions = {"0": 0, "1": 1}
    (tmp_path / "positions.json").write_text(json.dumps({"events": positions} if by_topic else positions))
    for _ in range(2):
        drain(topic, table, "--from", "@positions.json")
        assert ids(table) == list(range(10))


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [({"a": {"0": 5000}, "b": {"0": 1}}, "whose last is 2"), ({"a": {"0": 1}, "B": {"0": 1}}, 'leaves out "b"')],
)
def test_a_wrong_file_of_positions_is_refused_and_can_be_corrected(drain, cluster, table, tmp_path, wrong, cause):
    Topic(cluster, name="a").put(numbered(0, 3))
    Topic(cluster, name="b").put(numbered(3, 6))
    command = [f"kafka://{cluster.address}/a,b", table, "--from", "@positions.json"]
    (tmp_path / "positions.json").write_text(json.dumps(wrong))
    assert cause in drain(*command, code=1)["log"]
    (tmp_path / "positions.json").write_text(json.dumps({"a": {"0": 1}, "b": {"0": 1}}))
    drain(*command)
    assert ids(table) == [2, 5]


def test_trimmed_data_stops_it_until_it_is_told_to_continue(drain, cluster, table):
    topic = Topic(cluster)
    topic.put(numbered(0, 5))
    drain(topic, table)
    topic.put(numbered(5, 10))
    topic.overflow()
    topic.put(numbered(10, 15))
    options = [topic, table, "--where", "id >= `0`"]
    assert "--on-data-loss" in drain(*options, code=1)["log"]
    assert count(table) == 5
    drain(*options, "--on-data-loss", "continue")
    topic.put(numbered(15, 20))
    drain(*options)
    assert ids(table) == [*range(5), *range(10, 20)]


def test_app_id_switches_over_and_back_and_an_offset_of_zero_counts(drain, cluster, table):
    def write_as_theirs(landed, offsets):
        entries = [Transaction(f"theirs-{partition}", offset) for partition, offset in offsets.items()]
        properties = CommitProperties(app_transactions=entries)
        write_deltalake(table, pyarrow.table({"id": landed}), mode="append", commit_properties=properties)

    def stored():
        return [delta(table).transaction_version(f"theirs-{partition}") for partition in range(3)]

    topic = Topic(cluster, partitions=3)
    topic.put(numbered(0, 5), partition=0)
    topic.put(numbered(5, 10), partition=1)
    topic.put(numbered(10, 11), partition=2)
    write_as_theirs([0, 5, 6, 7], {0: 0, 1: 2})
    drain(topic, table, "--app-id", "theirs")
    assert (ids(table), stored()) == (list(range(11)), [4, 4, 0])
    topic.put(numbered(11, 15), partition=0)
    write_as_theirs([11, 12], {0: 6})
    drain(topic, table, "--app-id", "theirs")
    assert (ids(table), stored()) == (list(range(15)), [8, 4, 0])
    assert "--app-id" in drain(f"{topic},other", table, "--app-id", "theirs", code=2)["log"]


@pytest.mark.parametrize("partition_by", [None, "date"])
def test_their_dead_letter_table_is_kept(drain, cluster, table, tmp_path, partition_by):
    old = {"base64_bytes": "e30=", "json_string": "{}", "error": "old", "timestamp": datetime(2020, 1, 1, tzinfo=UTC)}
    old |= {"date": "2020-01-01"} if partition_by else {}
    write_deltalake(tmp_path / "dead", pyarrow.Table.from_pylist([old]), partition_by=partition_by)
    topic = Topic(cluster)
    topic.put([{"id": 1}, b"\xff broken", {"id": "two"}])
    drain(topic, table, "--dead-letters", "dead", "--schema", "id long", "--schema-changes", "reject")
    kept, *new = rows(tmp_path / "dead", "timestamp")
    broken, misfit = sorted(new, key=lambda letter: letter["position"])
    assert ids(table) == [1] and kept.items() >= old.items()
    assert base64.b64decode(broken["base64_bytes"]) == broken["bytes"] == b"\xff broken"
    assert json.loads(misfit["json_string"]) == {"id": "two"}
    for letter in new:
        assert letter["error"] and letter["timestamp"] == letter["time"]
        assert not partition_by or letter["date"] == letter["time"].date().isoformat()


def test_nulls_wrong_types_and_a_date_partition_break_nothing(drain, cluster, table):
    columns = {"id": pyarrow.int64(), "text": pyarrow.string(), "at": pyarrow.timestamp("us", "UTC")}
    write_deltalake(table, pyarrow.schema(columns | {"day": pyarrow.date32()}).empty_table(), partition_by="day")
    topic = Topic(cluster)
    topic.put(
        [
            {"id": 1, "text": None, "at": "2026-01-01T00:00:00Z", "day": "2026-01-01"},
            {"id": {"wrong": "type"}, "day": "2026-01-01"},
            {"id": 2, "text": {"a": [1]}, "at": NEW_YEAR_MS * 1000, "day": "2026-01-01"},
        ]
    )
    assert [drain(topic, table)["dead_letters"] for _ in range(2)] == [1, 0]
    first, second = rows(table)
    assert first == {"id": 1, "text": None, "at": datetime(2026, 1, 1, tzinfo=UTC), "day": date(2026, 1, 1)}
    assert (json.loads(second["text"]), second["at"]) == ({"a": [1]}, first["at"])


def test_check_lands_nothing_and_a_missing_topic_is_named(alluvium, cluster, topic, table):
    topic.put(numbered(0, 3))
    assert "4 partitions" in alluvium.run("ingest", topic, table, "--check").stdout
    assert not exists(table)
    cluster.control("topic_set_error", b"nowhere", 3)
    assert "nowhere" in alluvium.run("ingest", cluster.source("nowhere"), table, "--drain", code=1).stderr


def test_an_unreachable_broker_is_named_and_a_password_is_not(alluvium, table):
    address = f"127.0.0.1:{free_port()}"
    done = alluvium.run("ingest", f"kafka://{address}/events", table, "-X", f"sasl.password={PASSWORD}", code=1)
    assert address in done.stderr and PASSWORD not in done.stdout + done.stderr


@pytest.mark.parametrize("option", [f"sasl.pasword={PASSWORD}", PASSWORD, "isolation.level=read_uncommitted"])
def test_a_refused_x_option_is_wrong_usage_and_its_value_is_not_shown(alluvium, table, option):
    said = alluvium.run("ingest", "kafka://127.0.0.1:9/events", table, "-X", option, code=2).stderr
    assert "-X" in said and PASSWORD not in said


def test_tls_checks_the_broker_and_shows_the_clients_certificate(drain, cluster, topic, table, tmp_path, identity):
    topic.put(numbered(0, 8))
    certificate, key = certify(tmp_path, "client")
    options = settings({"security.protocol": "SSL", "ssl.certificate.location": certificate, "ssl.key.location": key})
    with Gateway(cluster, tls(*identity, client=certificate)):
        assert "certificate" in drain(topic, table, *options, "-X", f"ssl.ca.location={certificate}", code=1)["log"]
        drain(topic, table, *options, "-X", f"ssl.ca.location={identity[0]}")
    assert ids(table) == list(range(8))


def test_tls_trusts_the_authorities_that_the_user_names_in_any_way(drain, cluster, topic, table, tmp_path, identity):
    topic.put(numbered(0, 8))
    command, stranger = [topic, table, "-X", "security.protocol=SSL"], certify(tmp_path, "stranger")[0]
    variable = {"SSL_CERT_FILE": str(identity[0])}
    with Gateway(cluster, tls(*identity)):
        assert "certificate" in drain(*command, code=1)["log"]
        assert "certificate" in drain(*command, "-X", f"ssl.ca.location={stranger}", env=variable, code=1)["log"]
        assert drain(*command, env=variable)["rows"] == 8
        assert drain(*command, "--name", "b", "-X", f"ssl.ca.pem={identity[0].read_text()}")["rows"] == 8


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_sasl_takes_a_password_and_never_shows_it(drain, cluster, topic, table, identity, mechanism):
    topic.put(numbered(0, 8))
    exchange = plain if mechanism == "PLAIN" else partial(scram, f"sha{mechanism[-3:]}")
    options = {"security.protocol": "SASL_SSL", "ssl.ca.location": identity[0], "sasl.mechanism": mechanism}
    command = [topic, table, *settings(options | {"sasl.username": "lake"}), "-X"]
    with Gateway(cluster, tls(*identity), (mechanism, partial(exchange, "lake", PASSWORD))):
        said = drain(*command, f"sasl.password={PASSWORD}")["log"]
        if mechanism == "PLAIN":
            said += drain(*command, f"sasl.password={PASSWORD}-not", code=1)["log"]
            assert "authentication" in said.lower()
    assert ids(table) == list(range(8))
    assert PASSWORD not in said + "".join(entry.read_text() for entry in table.glob("_delta_log/*.json"))


def test_msk_iam_sends_a_presigned_url_as_its_token(drain, cluster, topic, table, identity):
    topic.put(numbered(0, 8))
    tokens, session = [], "a/session+token="
    options = {"security.protocol": "SASL_SSL", "ssl.ca.location": identity[0], "sasl.mechanism": "AWS_MSK_IAM"}
    with Gateway(cluster, tls(*identity), ("OAUTHBEARER", partial(bearer, tokens))):
        said = drain(topic, table, *settings(options), env={"AWS_SESSION_TOKEN": session})["log"]
    assert ids(table) == list(range(8)) and "=" not in tokens[0] and tokens[0] not in said

    # The URL is only read. Its client's name is added after signing.
    url = urlsplit(base64.urlsafe_b64decode(tokens[0] + "==").decode())
    query = dict(parse_qsl(url.query))
    signature, _ = query.pop("X-Amz-Signature"), query.pop("User-Agent")
    assert url[:3] == ("https", "kafka.us-east-1.amazonaws.com", "/")
    assert (query["Action"], query["X-Amz-Security-Token"]) == ("kafka-cluster:Connect", session)
    request = AWSRequest("GET", f"https://{url.netloc}/", params=query)
    request.context["timestamp"] = query["X-Amz-Date"]
    credentials = Credentials(KEYS["AWS_ACCESS_KEY_ID"], KEYS["AWS_SECRET_ACCESS_KEY"], session)
    signer = SigV4QueryAuth(credentials, "kafka-cluster", "us-east-1")
    assert query["X-Amz-Credential"] == signer.scope(request)
    assert signature == signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)


def test_a_table_that_is_put_back_to_an_earlier_copy_is_filled_again(alluvium, topic, table):
    worker = alluvium.start("ingest", topic, table, *PROMPTLY, *member())
    topic.put(numbered(0, 4))
    while_running([worker], lambda: count(table) == 4)
    earlier = set(table.glob("_delta_log/*"))
    topic.put(numbered(4, 8))
    while_running([worker], lambda: count(table) == 8)
    for entry in sorted(set(table.glob("_delta_log/*")) - earlier, reverse=True):
        entry.unlink()
    topic.put(numbered(8, 12))
    while_running([worker], lambda: count(table) >= 12)
    stop(worker)
    assert ids(table) == list(range(12))
