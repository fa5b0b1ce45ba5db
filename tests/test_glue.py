"""`--catalog`, against an emulator of Glue."""

import uuid

import boto3
import pytest
from support.changes import change
from support.program import lines, wait_until
from support.readers import count

from harness.proxy import Proxy

CDC = ["--cdc", "debezium", "--envelope", "keyed"]


@pytest.fixture
def glue(alluvium, ministack_port):
    with Proxy(ministack_port) as proxy:
        alluvium.env["AWS_ENDPOINT_URL_GLUE"], proxy.database = proxy.url, f"db_{uuid.uuid4().hex[:8]}"
        proxy.client = boto3.client("glue", endpoint_url=f"http://127.0.0.1:{ministack_port}", region_name="us-east-1")
        proxy.option = ["--catalog", f"glue://{proxy.database}"]
        yield proxy


def entries(glue):
    if glue.database not in [it["Name"] for it in glue.client.get_databases()["DatabaseList"]]:
        return {}
    return {it["Name"]: it for it in glue.client.get_tables(DatabaseName=glue.database)["TableList"]}


def test_a_table_is_registered_and_follows_its_columns_with_no_call_for_each_commit(alluvium, remote, glue):
    table = remote / "Orders"
    alluvium.land(
        [{"id": n, "tags": ["a"], "o": {"at": "2026-01-01T00:00:00Z"}} for n in range(20)],
        table,
        *glue.option,
        "--flush-messages",
        1,
    )
    assert len(glue.take()) <= 6
    entry = entries(glue)["orders"]
    assert (entry["Parameters"]["table_type"], entry["Parameters"]["spark.sql.sources.provider"]) == ("DELTA", "delta")
    assert (
        entry["StorageDescriptor"]["Location"]
        == entry["StorageDescriptor"]["SerdeInfo"]["Parameters"]["path"]
        == str(table)
    )
    entry["StorageDescriptor"]["Columns"][0]["Comment"] = "the order"
    kept = {name: entry[name] for name in ("Name", "StorageDescriptor", "Parameters")}
    glue.client.update_table(DatabaseName=glue.database, TableInput={**kept, "Description": "ours"})
    alluvium.land([{"id": 0.5, "new": True}], table, *glue.option)
    entry = entries(glue)["orders"]
    assert [tuple(it.values()) for it in entry["StorageDescriptor"]["Columns"]] == [
        ("id", "double", "the order"),
        ("tags", "array<string>"),
        ("o", "struct<at:timestamp>"),
        ("new", "boolean"),
    ]
    assert entry["Description"] == "ours"


def test_no_two_tables_get_one_name(alluvium, remote, glue):
    names = [
        ("public", "orders"),
        ("archive", "orders"),
        ("public", "订单"),
        ("public", "客户"),
        ("a_b", "c"),
        ("a", "b_c"),
        ("public", "Orders"),
    ]
    events = [change("c", {"id": 1}, 1, table=table, schema=schema) for schema, table in names]
    alluvium.land(
        [*events, "broken"], f"{remote}/{{schema}}/{{table}}", *CDC, *glue.option, "--history", f"{remote}-past"
    )
    alluvium.land([], f"{remote}/{{schema}}/{{table}}", *CDC, *glue.option, "--history", f"{remote}-past")
    places = {name: it["StorageDescriptor"]["Location"] for name, it in entries(glue).items()}
    assert sorted(places.values()) == sorted(
        f"{top}/{schema}/{table}" for schema, table in names for top in (remote, f"{remote}-past")
    )
    assert {"archive_orders", "archive_orders_history", "public_orders", "a_b_c"} < set(places)
    statements = [
        alluvium.run("status", remote / f"{schema}/{table}", "--ddl", "athena").stdout for schema, table in names
    ]
    assert len({text.split("`")[1] for text in statements}) == len(names) and "`archive_orders`" in statements[1]


def test_an_entry_that_points_elsewhere_is_left_alone(alluvium, remote, glue):
    alluvium.land([{"id": 1}], remote / "a/orders", *glue.option)
    assert "points to" in alluvium.land([{"id": 1}], remote / "b/orders", *glue.option, code=1)["log"]
    assert (
        entries(glue)["orders"]["StorageDescriptor"]["Location"] == str(remote / "a/orders")
        and count(remote / "b/orders") == 1
    )


def test_an_outage_delays_the_entry_and_not_the_data(alluvium, remote, glue):
    glue.fault = lambda request: 503
    worker = alluvium.start("ingest", "-", remote / "t", *glue.option, "--flush-interval", "100ms")
    for rows in (1, 2):
        worker.stdin.write(lines([{"id": rows}]))
        worker.stdin.flush()
        wait_until(lambda: count(remote / "t") == rows)  # noqa: B023
    assert not entries(glue)
    glue.fault = lambda request: None
    wait_until(lambda: "t" in entries(glue))


def test_tables_that_landed_before_are_registered_by_the_next_run(alluvium, remote, glue):
    path = f"{remote}/{{table}}"
    alluvium.land([change("c", {"id": 1}, 1)], path, *CDC)
    assert "Glue answers" in alluvium.run("ingest", "-", path, *CDC, *glue.option, "--check").stdout and not entries(
        glue
    )
    alluvium.land([], path, *CDC, *glue.option)
    assert list(entries(glue)) == ["t"]


def test_the_function_registers_and_keeps_a_history_before_it_answers(remote, glue, function):
    variables = {"ALLUVIUM_CATALOG": glue.option[1], "ALLUVIUM_KEY": "id", "ALLUVIUM_HISTORY": remote / "past"}
    record = {"messageId": "1", "receiptHandle": "1", "body": '{"id": 1}', "eventSource": "aws:sqs", "attributes": {}}
    assert function(DELTA_TABLE_URI=remote / "t", **variables).invoke({"Records": [record]}) == {
        "batchItemFailures": []
    }
    assert set(entries(glue)) == {"t", "t_history"} and count(remote / "past") == 1
