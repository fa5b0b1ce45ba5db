"""The meter, metrics, `status` and `plan`."""

import json
import threading
import time
import urllib.request
from collections import Counter

import pytest
from support.captures import MIRROR
from support.changes import change, line
from support.program import lines, numbered, wait_until

from harness.proxy import LOSE_REPLY
from harness.servers import accepts, free_port

MONTH = 730 * 3600
SQS_CALLS = {"ReceiveMessage": "receive", "DeleteMessageBatch": "delete", "GetQueueUrl": "get_queue_url"}
SQS_CALLS |= {"GetQueueAttributes": "get_queue_attributes"}


def used(report, service):
    return {kind: count for kind, count in report["requests"][service].items() if count}


def test_the_meter_equals_a_proxys_tally_and_prices_it(alluvium, tmp_path, s3, sqs, queue, remote):
    queue.send(numbered(0, 60))
    for proxy in (s3, sqs):
        proxy.fault = lambda request, proxy=proxy: 503 if len(proxy.requests) % 5 == 0 else None
    s3.fault = lambda request: [503, LOSE_REPLY, *[None] * 5][len(s3.requests) % 7]
    (tmp_path / "prices.toml").write_text("sqs-million-requests = 2\n")
    report = alluvium.ingest(queue, remote, "--drain", "--flush-messages", 20, "--prices", "prices.toml")
    kinds = Counter(request.kind for request in s3.requests)
    assert used(report, "s3") == kinds
    assert used(report, "sqs") == Counter(SQS_CALLS[request.kind] for request in sqs.requests)
    dollars = 5 * (kinds["put"] + kinds["list"]) + 0.4 * (kinds["get"] + kinds["head"]) + 2 * len(sqs.requests)
    assert report["cost_usd"] == pytest.approx(dollars / 1e6)


@pytest.mark.parametrize(
    ("text", "words"), [("\ns3-puts = 1", "line 2"), ("s3-gb-month = -1", "not a price"), ('{"list": 1}', "string")]
)
def test_a_wrong_price_list_is_refused(alluvium, tmp_path, text, words):
    (tmp_path / "prices").write_text(text)
    assert words in alluvium.run("ingest", "-", "table", "--prices", "prices", code=2).stderr


def test_an_invocation_logs_embedded_metrics(queue, function, remote):
    queue.send(numbered(0, 3))
    instance = function(DELTA_TABLE_URI=remote)
    instance.invoke(queue.trigger(3))
    found = wait_until(lambda: [line for line in instance.log.read_text().splitlines() if '"_aws"' in line])
    record = json.loads(found[0])
    [directive] = record["_aws"]["CloudWatchMetrics"]
    assert all(metric["Name"] in record for metric in directive["Metrics"]) and "FunctionName" in record
    assert record["Rows"] == 3 and record["CostUsd"] > 0 and record["summary"]["requests"]["s3"]["put"] == 2


def test_metrics_show_each_tables_freshness_and_keep_names_as_text(alluvium):
    port, now = free_port(), int(time.time() * 1000)
    options = ["--metrics", f"127.0.0.1:{port}", "--name", 'a"\n', "--flush-messages", 2, "--log-format", "json"]
    process = alluvium.start("ingest", "-", "lake/{table}", *MIRROR, *options)
    heartbeat = line({"serverName": "pg"}, {"ts_ms": now - 500_000}, "__debezium-heartbeat.pg")
    process.stdin.write(lines([heartbeat, change("c", {"id": 1}, 1, ts_ms=now - 900_000), heartbeat]))
    process.stdin.flush()
    wait_until(lambda: accepts(port))

    def get(path):
        return (
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}").read()
        )

    wait_until(lambda: b'alluvium_rows_total{pipeline="a\\"\\n"} 1\n' in get("/metrics"))
    samples = [text.rsplit(" ", 1) for text in get("/metrics").decode().splitlines() if text[0] != "#"]
    values = {name.split("{")[0]: float(value) for name, value in samples}
    assert values["alluvium_database_delay_seconds"] >= 900 and values["alluvium_heartbeat_age_seconds"] >= 500
    assert values["alluvium_last_row_timestamp_seconds"] >= now / 1000 and get("/healthz") == b"ok\n"
    assert all("message" in json.loads(text) for text in process.communicate()[1].splitlines())


def test_status_describes_the_table_and_advises(alluvium, tmp_path, table):
    strict = ["--key", "id", "--schema-changes", "reject", "--name", "a/b"]
    alluvium.land(numbered(0, 220, v=0), table, *strict, "--flush-messages", 2)
    alluvium.land([{"id": 0, "v": "x"}, {"id": 1, "v": "y"}, "{", *numbered(0, 220, v=1)[::2]], table, *strict)
    status = alluvium.status(table)
    assert (status["version"], status["rows"], status["files"], status["key"]) == (110, 220, 111, ["id"])
    assert status["masked_share"] == pytest.approx(1 / 3) and status["file_sizes"][0]["files"] == 111
    pipeline, path = status["pipelines"]["a/b"], tmp_path / "input-0.jsonl"
    assert pipeline["positions"][str(path)] == str(path.stat().st_size - 1) and pipeline["last_version"] == 110
    assert sum(status["dead_letters_by_cause"].values()) == status["dead_letters"] > 0
    assert status["upkeep"]["optimize"]["last"] is None and status["upkeep"]["optimize"]["next"]
    text = alluvium.run("status", table).stdout
    assert all(words in text for words in ["220 rows", "alluvium optimize", "--purge", "alluvium redrive"])

    alluvium.run("optimize", table)
    status = alluvium.status(table, "--max-age", "1h")
    assert status["upkeep"]["optimize"]["last"] > status["last_row"] and status["masked_share"] == 0
    assert "no row has landed" in alluvium.run("status", table, "--max-age", "1ms", code=1).stderr


def test_status_groups_dead_letters_by_cause(alluvium, table):
    alluvium.land([{"id": 1}, {"id": "x"}, {"id": "y"}, "{]"], table, "--schema=id long", "--schema-changes=reject")
    causes = alluvium.status(table)["dead_letters_by_cause"]
    assert causes == {'"id" does not fit long': 2, "not valid JSON": 1}


def test_ddl_registers_the_table(alluvium, remote):
    place = remote / "it's"
    alluvium.land(numbered(0, 1), place)
    assert f"`it_s`\nLOCATION '{remote}/it\\'s/'" in alluvium.run("status", place, "--ddl", "athena").stdout
    assert "USING DELTA" in alluvium.run("status", place, "--ddl", "databricks").stdout


def plan(alluvium, rate, size, freshness):
    found = json.loads(alluvium.run("plan", "--rate", rate, "--size", size, "--freshness", freshness, "--json").stdout)
    return found, {way["name"]: way for way in found["ways"]}


def test_plan_adds_up_and_knows_the_limits(alluvium):
    found, ways = plan(alluvium, 0.1, "1KiB", "5m")
    assert found["cheapest"] == found["cheapest_by_rate"][0]["way"] == "SQS + Lambda"
    assert all(way["usd"] == pytest.approx(sum(line["usd"] for line in way["lines"])) for way in ways.values())
    assert found["send_message_batch_saves_usd"] == pytest.approx(0.09 * MONTH * 0.4e-6)
    found, ways = plan(alluvium, 5000, "1KiB", "1m")
    assert found["cheapest"] == "Kinesis + worker" and ways["Kinesis + worker"]["settings"]["shards"] == "7"
    assert "in flight" in ways["SQS + worker"]["warnings"][0]
    assert not plan(alluvium, 1, "2MiB", "1m")[1]["SQS + Lambda"]["is_possible"]
    text = alluvium.run("plan", "--rate", 200, "--size", "1KiB", "--freshness", "2m").stdout
    assert all(words in text for words in ["####", "BUFFER_MORE_MESSAGES", "Assumed", "SendMessageBatch"])


def test_plan_predicts_a_runs_requests(alluvium, s3, sqs, queue, remote):
    """The plan is made for the rate that the run turned out to have, so no speed is relied on."""
    worker = alluvium.start("ingest", queue, remote, "--flush-interval", "3.6s")
    stop, sent = threading.Event(), []

    def receives():
        return sum(request.kind == "ReceiveMessage" for request in sqs.requests)

    def produce():
        asked = 0
        while not stop.wait(0.04):
            # On a busy machine messages would pile up and share a receive, which a steady rate does not.
            if receives() > asked:
                asked = receives()
                queue.send([{"id": len(sent)}])
                sent.append(1)

    def after_commits(count):
        wait_until(lambda: sum(request.is_commit for request in s3.requests) >= count)
        return time.monotonic(), len(sent), len(s3.requests), len(sqs.requests)

    threading.Thread(target=produce, daemon=True).start()
    first, last = after_commits(1), after_commits(6)
    stop.set()
    worker.terminate()
    seconds, messages, s3_requests, sqs_requests = (end - start for start, end in zip(first, last, strict=True))
    way = plan(alluvium, messages / seconds, "10", "4s")[1]["SQS + worker"]
    assert way["settings"]["--flush-interval"] == "3.6s"
    for service, measured in [("s3", s3_requests), ("sqs", sqs_requests)]:
        monthly = sum(count for kind, count in way["requests"].items() if kind.startswith(service))
        assert monthly / MONTH * seconds == pytest.approx(measured, rel=0.1)
