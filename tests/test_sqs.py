"""`alluvium ingest sqs://`, against the SQS emulator."""

import json
import random
import signal
import threading
from datetime import UTC, datetime

import pyarrow
import pytest
from deltalake import write_deltalake
from support.program import numbered, wait_until
from support.queue import Queue
from support.readers import count, exists, ids, letters, rows

from harness.proxy import LOSE_REPLY, Proxy

BRIEFLY = ["--visibility-timeout", "2s"]


def refusal(code, status=400):
    return status, json.dumps({"__type": f"com.amazonaws.sqs#{code}", "message": "injected"}).encode()


def calls(proxy, kind):
    return [request for request in proxy.requests if request.kind == kind]


def test_a_backlog_is_drained_and_deleted_in_full_tens(alluvium, sqs, queue, table):
    queue.send(numbered(0, 300))
    report = alluvium.ingest(queue, table, "--drain")
    assert ids(table) == list(range(300))
    assert queue.size() == 0
    assert report["requests"]["sqs"]["delete"] == len(calls(sqs, "DeleteMessageBatch")) == 30
    assert sum(report["requests"]["sqs"].values()) == len(sqs.requests)


def test_a_queue_may_be_named_by_url_or_arn(alluvium, queue, table):
    for number, address in enumerate([queue.url, f"arn:aws:sqs:us-east-1:000000000000:{queue.name}"]):
        queue.send([{"id": number}])
        alluvium.ingest(address, table, "--drain")
    assert ids(table) == [0, 1]


def test_an_idle_worker_keeps_one_long_poll_and_flushes_on_sigterm(alluvium, sqs, queue, table):
    worker = alluvium.start("ingest", queue, table, "--flush-interval", "1h")
    wait_until(lambda: calls(sqs, "ReceiveMessage"))
    assert [json.loads(call.body)["WaitTimeSeconds"] for call in calls(sqs, "ReceiveMessage")] == [20]
    queue.send(numbered(0, 10))
    wait_until(lambda: queue.sizes() == (0, 10))
    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert (ids(table), queue.size()) == (list(range(10)), 0)


def test_a_crash_between_commit_and_delete_doubles_nothing(alluvium, sqs, queue, remote):
    queue.send([*numbered(0, 40), "broken"])
    worker = alluvium.start("ingest", queue, remote, "--drain", *BRIEFLY)
    sqs.fault = lambda request: (worker.kill(), 500)[1] if request.kind == "DeleteMessageBatch" else None
    worker.wait()
    sqs.fault = lambda request: None
    queue.wait_until_visible()
    assert (count(remote), queue.size()) == (40, 41)
    report = alluvium.ingest(queue, remote, "--drain")
    assert (report["duplicates"], report["commits"]) == (41, 0)
    assert (ids(remote), len(letters(remote)), queue.size()) == (list(range(40)), 1, 0)


def test_deletes_that_fail_or_delete_nothing_double_nothing(alluvium, sqs, queue, table):
    queue.send(numbered(0, 20))
    answers = iter([(200, b'{"Successful": [], "Failed": []}')])
    sqs.fault = lambda request: next(answers, 503) if request.kind == "DeleteMessageBatch" else None
    assert "will not be doubled" in alluvium.ingest(queue, table, "--drain", *BRIEFLY)["log"]
    sqs.fault = lambda request: None
    queue.wait_until_visible()
    queue.send(numbered(20, 25))
    assert alluvium.ingest(queue, table, "--drain")["duplicates"] == 20
    assert (ids(table), queue.size()) == (list(range(25)), 0)


def test_entries_that_fail_inside_a_200_are_deleted_again(alluvium, sqs, queue, table):
    queue.send(numbered(0, 10))
    failed = [{"Id": str(index), "SenderFault": False, "Code": "InternalError"} for index in range(10)]
    reply = 200, json.dumps({"Successful": [], "Failed": failed}).encode()
    sqs.once(lambda request: request.kind == "DeleteMessageBatch", lambda: reply)
    alluvium.ingest(queue, table, "--drain")
    assert (ids(table), queue.size(), len(calls(sqs, "DeleteMessageBatch"))) == (list(range(10)), 0, 2)


@pytest.mark.parametrize("first_to_commit", ["first to receive", "second to receive"])
def test_two_workers_that_hold_the_same_messages_land_them_once(alluvium, sqs, s3, queue, remote, first_to_commit):
    alluvium.land([{"id": -1}], remote)
    queue.send(numbered(0, 30))
    gates, waiting = [threading.Event(), threading.Event()], []

    def hold(request):
        if request.is_commit and len(waiting) < 2:
            waiting.append(request)
            gates[len(waiting) - 1].wait()

    s3.fault = hold
    sqs.fault = lambda request: refusal("Unsupported") if request.kind == "ChangeMessageVisibilityBatch" else None
    workers = [alluvium.start("ingest", queue, remote, "--drain", "--flush-messages", 30, *BRIEFLY)]
    wait_until(lambda: len(waiting) == 1)
    # Stopped, it cannot take its own messages again when they show.
    workers[0].send_signal(signal.SIGSTOP)
    queue.wait_until_visible()
    workers.append(alluvium.start("ingest", queue, remote, "--drain", "--flush-messages", 30))
    wait_until(lambda: len(waiting) == 2)
    workers[0].send_signal(signal.SIGCONT)
    for index in (0, 1) if first_to_commit == "first to receive" else (1, 0):
        gates[index].set()
        assert workers[index].wait() == 0
    assert ids(remote) == list(range(-1, 30))


def test_while_s3_is_down_nothing_is_deleted_or_shown_and_then_it_goes_on(alluvium, sqs, s3, queue, remote):
    queue.send(numbered(0, 20))
    s3.fault = lambda request: 503 if request.method == "PUT" else None
    worker = alluvium.start("ingest", queue, remote, "--drain", "--visibility-timeout", "6s")
    # So many extensions take longer than the first visibility lasts.
    wait_until(lambda: len(calls(sqs, "ChangeMessageVisibilityBatch")) >= 6)
    assert (queue.sizes(), calls(sqs, "DeleteMessageBatch")) == ((0, 20), [])
    s3.fault = lambda request: None
    assert worker.wait() == 0
    assert (ids(remote), queue.size()) == (list(range(20)), 0)


def test_workers_killed_at_random_on_faulty_services_land_each_message_once(alluvium, sqs, s3, queue, remote):
    chance = random.Random(3)
    queue.send(numbered(0, 500))
    command = ["ingest", queue, remote, "--drain", "--flush-messages", 40, *BRIEFLY]
    workers = [alluvium.start(*command) for _ in range(3)]

    def fault(request):
        if chance.random() < 0.02:
            chance.choice(workers).kill()
        return chance.choice([LOSE_REPLY, 503]) if chance.random() < 0.05 else None

    s3.fault = sqs.fault = fault

    def is_drained():
        workers[:] = [worker if worker.poll() is None else alluvium.start(*command) for worker in workers]
        return queue.size() == 0

    wait_until(is_drained)
    alluvium.stop_all()
    assert ids(remote) == list(range(500))


def test_a_fifo_queue_keeps_its_order_and_is_not_starved_by_the_buffer(alluvium, sqs, table):
    queue = Queue(sqs.client, ".fifo", FifoQueue="true", ContentBasedDeduplication="true")
    queue.send(numbered(0, 60), lambda body: {"MessageGroupId": str(body["id"] % 2)})
    worker = alluvium.start("ingest", queue, table, "--flush-interval", "1h")
    wait_until(lambda: queue.size() == 0)
    worker.terminate()
    landed = [row["id"] for row in alluvium.show(table)]
    for group in (0, 1):
        assert [number for number in landed if number % 2 == group] == list(range(group, 60, 2))


def test_the_in_flight_limit_brings_an_early_commit(alluvium, sqs, queue, table):
    queue.send(numbered(0, 100))
    full = refusal("OverLimit", 403)
    sqs.fault = lambda request: full if request.kind == "ReceiveMessage" and queue.sizes()[1] >= 20 else None
    worker = alluvium.start("ingest", queue, table, "--flush-interval", "1h", "--max-receivers", 1)
    wait_until(lambda: queue.size() == 0)
    worker.terminate()
    assert ids(table) == list(range(100))


def test_a_bad_message_is_a_dead_letter_and_its_neighbours_land(alluvium, queue, table):
    queue.send([{"id": 0}, '{"id": oops}', '{"id": 1}{"id": 2}\n{"id": 3}'])
    alluvium.ingest(queue, table, "--drain")
    [letter] = letters(table)
    assert (ids(table), letter["bytes"], letter["source"], queue.size()) == (
        [0, 1, 2, 3],
        b'{"id": oops}',
        str(queue),
        0,
    )


def test_a_flood_of_bad_messages_stops_it_with_nothing_acknowledged(alluvium, queue, table):
    queue.send([*numbered(0, 40), *["not json"] * 80])
    assert "--max-bad-share" in alluvium.ingest(queue, table, "--drain", *BRIEFLY, code=1)["log"]
    assert (exists(table), queue.size()) == (False, 120)
    queue.wait_until_visible()
    assert alluvium.ingest(queue, table, "--drain", "--max-bad-share", "100%")["dead_letters"] == 80


@pytest.mark.parametrize(
    ("envelope", "body"),
    [
        ("sns,records", {"Type": "Notification", "Message": '{"Records": [{"id": 0}]} {"Records": [{"id": 1}]}'}),
        ("records", {"Records": numbered(0, 2)}),
    ],
)
def test_envelopes_are_opened(alluvium, queue, table, envelope, body):
    queue.send([body, {"id": 2}])
    alluvium.ingest(queue, table, "--drain", "--envelope", envelope)
    assert ids(table) == [0, 1]
    assert "--envelope" in letters(table)[0]["error"]
    alluvium.run("redrive", table, "--envelope", "none")
    assert (ids(table), letters(table)) == ([0, 1, 2], [])


def test_ds_and_metadata_come_from_the_message(alluvium, queue, table):
    write_deltalake(table, pyarrow.table({"id": [0], "ds": ["2020-01-01"]}), partition_by=["ds"])
    tenant = {"MessageAttributes": {"tenant": {"DataType": "String", "StringValue": 'a"b'}}}
    queue.send([{"id": 1}, {"id": 2, "ds": "2021-02-03"}], lambda body: tenant)
    alluvium.ingest(queue, table, "--drain", "--metadata")
    _, filled, given = rows(table)
    assert filled["ds"] == filled["_source"]["arrived"].astimezone(UTC).date().isoformat()
    assert filled["_source"]["arrived"] <= datetime.now(UTC)
    assert (given["ds"], given["_source"]["source"], given["_source"]["attributes"]) == (
        "2021-02-03",
        str(queue),
        {"tenant": 'a"b'},
    )


def test_check_takes_nothing_and_names_a_missing_permission(alluvium, sqs, queue, table):
    queue.send(numbered(0, 3))
    assert "about 3 messages" in alluvium.run("ingest", queue, table, "--check").stdout
    assert (exists(table), queue.sizes()) == (False, (3, 0))
    sqs.fault = lambda request: refusal("AccessDenied", 403) if request.kind == "DeleteMessageBatch" else None
    assert "allow sqs:DeleteMessage" in alluvium.run("ingest", queue, table, "--check", code=1).stderr


@pytest.mark.parametrize("address", ["sqs://nowhere", "http://127.0.0.1:9/000000000000/nowhere"])
def test_a_missing_queue_is_named(alluvium, sqs, table, address):
    said = alluvium.run("ingest", address, table, code=1).stderr
    assert "sqs://nowhere" in said and "does not exist" in said


def test_an_assumed_role_reads_the_queue_and_not_the_table(alluvium, sqs, s3, queue, remote, ministack_port):
    def keys(proxy):
        return {request.headers["authorization"].split("Credential=")[1].split("/")[0] for request in proxy.requests}

    queue.send(numbered(0, 3))
    role = "arn:aws:iam::000000000000:role/reader"
    with Proxy(ministack_port) as sts:
        alluvium.ingest(queue, remote, "--drain", "--assume-role", role, env={"AWS_ENDPOINT_URL_STS": sts.url})
    assert ids(remote) == [0, 1, 2]
    assert keys(s3) == keys(sts) == {"testing"} and "testing" not in keys(sqs)


def test_a_queue_that_cannot_be_reached_at_start_up_ends_the_run(alluvium, table):
    said = alluvium.run("ingest", "http://127.0.0.1:9/000000000000/orders", table, code=1).stderr
    assert "check the credentials, the endpoint and the network" in said
