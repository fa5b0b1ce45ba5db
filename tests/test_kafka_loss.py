"""Logs that are cut short, made anew or trimmed, against librdkafka's mock cluster."""

import signal

import pyarrow
import pytest
from deltalake import CommitProperties, Transaction, write_deltalake
from support.gateway import JOIN, WITHOUT_TOPIC_IDS, Gateway
from support.kafka import Topic, member
from support.program import numbered
from support.readers import count, ids
from support.watch import PROMPTLY, stop, while_running

CONTINUE = ["--on-data-loss", "continue"]
LONG_SESSION = ["-X", "session.timeout.ms=120000"]
TRANSACTION = {"transactional.id": "writer"}


@pytest.fixture
def topic(cluster):
    return Topic(cluster)


@pytest.fixture
def drain(alluvium, topic, table):
    return lambda *args, **options: alluvium.ingest(topic, table, *args, "--drain", *member(), **options)


@pytest.mark.parametrize("app_id", [[], ["--app-id", "theirs"]], ids=["own offsets", "app id"])
@pytest.mark.parametrize("grown", [3, 5, 9], ids=["shorter", "as long", "longer"])
def test_a_topic_made_anew_between_runs_is_loss(drain, topic, table, grown, app_id):
    topic.put(numbered(10, 15))
    drain(*app_id)
    topic.make_anew()
    topic.put(numbered(20, 20 + grown))
    log = drain(*app_id, code=1)["log"]
    assert 'partition 0 of "events"' in log and "made anew" in log and "--on-data-loss" in log
    assert count(table) == 5
    drain(*app_id, *CONTINUE)
    topic.put([{"id": 99}])
    assert "made anew" not in drain(*app_id)["log"]
    assert ids(table) == [*range(10, 15), *range(20, 20 + grown), 99]


def test_a_message_in_the_place_of_a_marker_is_loss(drain, topic, table):
    topic.put(numbered(0, 2), options=TRANSACTION, timestamp=1)
    drain()
    topic.make_anew()
    topic.put(numbered(0, 4), timestamp=1)
    assert "cut short" in drain(code=1)["log"]


def made_anew(topic):
    topic.make_anew()
    topic.put(numbered(20, 29))


def cut_by_an_election(topic):
    """The new leader had the first three messages."""
    topic.make_anew()
    topic.put(numbered(10, 13), timestamp=1)
    topic.elect()
    topic.put(numbered(20, 29))


def cut_with_a_marker_at_the_position(topic):
    topic.make_anew()
    topic.put(numbered(10, 13), timestamp=1)
    topic.elect()
    topic.put(numbered(20, 21), options=TRANSACTION)
    topic.put(numbered(21, 29))


@pytest.mark.parametrize("policy", ["fail", "continue"])
@pytest.mark.parametrize("change", [made_anew, cut_by_an_election, cut_with_a_marker_at_the_position])
def test_a_log_that_changes_during_a_run_is_loss(alluvium, cluster, topic, table, change, policy):
    # With no ids, a topic that the mock makes anew is the same topic with another log.
    with Gateway(cluster, versions=None if change is made_anew else WITHOUT_TOPIC_IDS) as gateway:
        topic.put(numbered(10, 15), timestamp=1)
        worker = alluvium.start("ingest", topic, table, *PROMPTLY, "--on-data-loss", policy, *LONG_SESSION)
        while_running([worker], lambda: count(table) == 5)
        joins = gateway.calls[JOIN]
        worker.send_signal(signal.SIGSTOP)
        change(topic)
        worker.send_signal(signal.SIGCONT)
        if policy == "fail":
            assert "made anew or cut short" in worker.communicate(timeout=120)[1].decode()
            assert (worker.returncode, ids(table)) == (1, list(range(10, 15)))
        else:
            again = [] if change is made_anew else [10, 11, 12]
            while_running([worker], lambda: count(table) >= 14 + len(again))
            assert "made anew or cut short" in stop(worker)
            assert ids(table) == sorted([*range(10, 15), *again, *range(20, 29)])
        assert gateway.calls[JOIN] == joins, "a rebalance would have had the log checked anyway"


def test_members_that_share_a_topic_made_anew_read_it_once(alluvium, cluster, table):
    topic = Topic(cluster, partitions=4)
    topic.put(numbered(0, 8))
    alluvium.ingest(topic, table, "--drain", *member())
    topic.make_anew()
    topic.put(numbered(8, 40))
    workers = [alluvium.start("ingest", topic, table, *member("lake"), *PROMPTLY, *CONTINUE) for _ in range(2)]
    while_running(workers, lambda: count(table) >= 40)
    stop(workers[0])
    topic.put(numbered(40, 44))
    while_running(workers[1:], lambda: count(table) >= 44)
    stop(workers[1])
    assert ids(table) == list(range(44))


def test_a_clean_election_is_no_loss(alluvium, topic, table):
    topic.put(numbered(0, 5))
    worker = alluvium.start("ingest", topic, table, *PROMPTLY)
    while_running([worker], lambda: count(table) == 5)
    topic.elect()
    topic.put(numbered(5, 9))
    while_running([worker], lambda: count(table) >= 9)
    stop(worker)
    assert ids(table) == list(range(9))


@pytest.mark.parametrize("later", [0, 2])
@pytest.mark.parametrize("how", ["trimmed", "compacted"])
def test_a_last_message_that_has_gone_is_no_loss(drain, cluster, topic, table, how, later):
    with Gateway(cluster, versions=WITHOUT_TOPIC_IDS) as gateway:
        for id in range(3):
            topic.put([{"id": id}], [id])
        drain()
        topic.trim(3) if how == "trimmed" else gateway.compacted.add(2)
        topic.put(numbered(3, 3 + later))
        assert drain()["rows"] == later
        assert gateway.served[2] == 1
    assert ids(table) == list(range(3 + later))


def test_an_offset_that_kafka_delta_ingest_has_moved_is_not_checked(drain, topic, table):
    topic.put(numbered(0, 3))
    drain("--app-id", "theirs")
    topic.put(numbered(3, 7))
    properties = CommitProperties(app_transactions=[Transaction("theirs-0", 4)])
    write_deltalake(table, pyarrow.table({"id": [3, 4]}), mode="append", commit_properties=properties)
    drain("--app-id", "theirs")
    assert ids(table) == list(range(7))


def test_a_partition_that_was_empty_at_first_reports_what_is_deleted_unread(drain, topic, table):
    drain()
    topic.put(numbered(0, 4))
    topic.trim(2)
    assert "deleted unread" in drain(code=1)["log"]


def test_retention_that_takes_only_a_marker_is_no_loss(alluvium, drain, topic, table):
    topic.put(numbered(0, 3), options=TRANSACTION)
    worker = alluvium.start("ingest", topic, table, *PROMPTLY, *member("lake"))
    while_running([worker], lambda: topic.reported("lake") == [4])
    stop(worker)
    topic.trim(4)
    assert drain()["rows"] == 0
    topic.put(numbered(3, 5))
    drain()
    assert ids(table) == list(range(5))
    topic.put(numbered(5, 7))
    topic.trim(7)
    assert "deleted unread" in drain(code=1)["log"]
