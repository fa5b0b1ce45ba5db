"""`alluvium rewrite`."""

import json
import os
import pty
import shutil
import subprocess
from datetime import date
from decimal import Decimal

import pyarrow.parquet
import pytest
from support.captures import MIRROR
from support.changes import change, document
from support.program import ROOT, lines, numbered, wait_until
from support.readers import actions, count, delta, ids, query, rows, types
from support.watch import PROMPTLY, stop, while_running

ORDERS = [
    {"id": 1, "price": 12.5, "card": "4111-1", "user": {"mail": "a", "pin": 7}, "at": "2024-06-15T10:00:00Z"},
    {"id": 2, "price": 3.0, "card": "4111-2", "user": {"mail": "b", "pin": 8}, "at": "2024-06-16T10:00:00Z"},
]


def test_it_renames_retypes_drops_and_partitions_in_one_commit(alluvium, table):
    alluvium.land(ORDERS, table)
    options = ["--rename", "user.mail=email", "--schema", "price decimal(8,2)", "--drop", "card,user.pin"]
    options += ["--partition-by", "day=date(at)"]
    assert "rename user.mail to email" in alluvium.run("rewrite", table, *options, "--dry-run").stdout
    assert delta(table).version() == 0
    alluvium.run("rewrite", table, *options)
    assert delta(table).version() == 1 and delta(table).metadata().partition_columns == ["day"]
    assert [(row["price"], row["user"], row["day"]) for row in rows(table)] == [
        (Decimal("12.50"), {"email": "a"}, date(2024, 6, 15)),
        (Decimal("3.00"), {"email": "b"}, date(2024, 6, 16)),
    ]
    assert all("4111" not in str(pyarrow.parquet.read_table(path)) for path in delta(table).file_uris())
    # The source still sends the old name.
    alluvium.land([{"id": 3, "user": {"mail": "c"}, "at": "2024-06-17T00:00:00Z"}], table)
    assert (rows(table)[2]["user"], rows(table)[2]["day"]) == ({"email": "c"}, date(2024, 6, 17))


def test_a_pipeline_goes_on_with_the_options_that_it_had(alluvium, table):
    options = ["--schema", "price double", "--partition-by", "card", "--key", "id"]
    alluvium.land(ORDERS, table, *options)
    alluvium.run("rewrite", table, "--schema", "price decimal(8,2)", "--partition-by", "", "--rename", "id=order_id")
    alluvium.land([ORDERS[0] | {"price": 1.25}], table, *options)
    assert [(row["order_id"], row["price"]) for row in rows(table, "order_id")] == [(1, 1.25), (2, 3)]


def test_rescued_values_move_into_their_column_and_misfits_out_of_it(alluvium, table):
    alluvium.land([{"id": 1, "zip": 90210}], table)
    alluvium.land([{"id": 2, "zip": "02134"}], table)
    alluvium.run("rewrite", table, "--schema", "zip string")
    assert [(row["zip"], row["_rescued_data"]) for row in rows(table)] == [("90210", None), ("02134", None)]
    alluvium.run("rewrite", table, "--schema", "zip integer")
    assert [(row["zip"], row["_rescued_data"]) for row in rows(table)] == [(90210, None), (None, '{"zip":"02134"}')]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--drop", "user.mial"], 'did you mean "user.mail"'),
        (["--rename", "prise=cost"], 'did you mean "price"'),
        (["--schema", "prise long"], 'did you mean "price"'),
        (["--partition-by", "user"], "choose a plain value"),
        (["--drop", "id"], "in the key"),
        (["--rename", "card=id"], "cannot be merged"),
        (["--partition-by", "card=date(at)"], "another name"),
        (["--schema", "id byte"], "only be widened"),
        (["--drop", "_arrival"], "its own columns"),
    ],
)
def test_a_mistake_changes_nothing(alluvium, table, options, words):
    alluvium.land(ORDERS, table, "--key", "id")
    assert words in alluvium.run("rewrite", table, *options, code=1).stderr
    assert delta(table).version() == 0


def test_a_pipelines_variables_do_not_change_the_table(alluvium, table):
    alluvium.land(ORDERS, table)
    assert "Nothing to rewrite" in alluvium.run("rewrite", table, env={"ALLUVIUM_DROP": "card"}).stdout


@pytest.mark.parametrize("options", [[], ["--key", "id"]], ids=["appends", "upserts"])
def test_it_runs_beside_a_writer(alluvium, table, options):
    alluvium.land(numbered(0, 20_000, v=0), table, *options)
    worker = alluvium.start("ingest", "-", table, *options, *PROMPTLY)
    rewrite, sent = alluvium.start("rewrite", table, "--schema", "v string", "--rename", "v=w"), 0
    while rewrite.poll() is None or sent < 3:
        worker.stdin.write(lines([{"id": sent, "v": 1}]))
        worker.stdin.flush()
        sent += 1
        while_running([worker], lambda sent=sent: len(actions(table, "add")) > sent)
    assert rewrite.returncode == 0, rewrite.stderr.read()
    changed = "select count(*) as n from t where w = '1'"
    while_running([worker], lambda: query(table, changed)["n"][0].as_py() == sent)
    stop(worker)
    assert count(table) == 20_000 + (0 if options else sent) and types(table)["w"] == "string"


def test_a_kill_leaves_the_table_as_it_was_or_as_it_is_to_be(alluvium, table):
    alluvium.land(numbered(0, 3000, v=1), table, "--flush-messages", 100, "--partition-by", "v")
    before = len(list(table.rglob("*.parquet")))
    process = alluvium.start("rewrite", table, "--schema", "id string")
    wait_until(lambda: len(list(table.rglob("*.parquet"))) > before)
    process.kill()
    assert sorted(map(int, ids(table))) == list(range(3000))
    alluvium.run("rewrite", table, "--schema", "id string")
    assert sorted(ids(table)) == sorted(map(str, range(3000)))


def test_with_no_option_it_rewrites_what_older_readers_refuse(alluvium, tmp_path):
    table = shutil.copytree(ROOT / "tests/data/format-1/floats", tmp_path / "floats", copy_function=shutil.copy)
    before = rows(table)
    assert "Rewrote" in alluvium.run("rewrite", table).stdout
    assert rows(table) == before and not any(add["dataChange"] for add in actions(table, "add")[1:])
    assert "Nothing to rewrite" in alluvium.run("rewrite", table).stdout


def test_a_terminal_gets_a_progress_bar(alluvium, s3, remote):
    alluvium.land(ORDERS, remote)
    ours, theirs = pty.openpty()
    options = {"stderr": theirs, "stdout": subprocess.DEVNULL, "env": {"TERM": "xterm"}}
    process = alluvium.start("rewrite", remote, "--drop", "card", **options)
    assert process.wait() == 0 and b"rewriting" in os.read(ours, 10_000)
    assert alluvium.status(remote)["rescued_by_column"] == {}


def test_columns_that_come_to_have_one_name_are_merged(alluvium, table):
    alluvium.land([{"id": 1, "a": "A"}, {"id": 2, "b": "B"}, {"id": 3, "a": "old", "x": "kept"}], table)
    alluvium.run("rewrite", table, "--rename", "a=x")
    assert [(row["x"], row["_rescued_data"]) for row in rows(table)][::2] == [("A", None), ("kept", '{"a":"old"}')]
    alluvium.land([{"id": 4, "c": "C"}], table)
    alluvium.run("rewrite", table, "--rename", "b=y", "--rename", "c=y")
    assert [row["y"] for row in rows(table)] == [None, "B", None, "C"]


def test_a_field_is_dropped_from_mongodbs_whole_document_too(alluvium, table):
    event = document("c", 1, after={"_id": 1, "card": "4111", "a": 1})
    alluvium.land([event], table, *MIRROR)
    alluvium.run("rewrite", table, "--drop", "card")
    assert "4111" not in str(rows(table)) and json.loads(rows(table)[0]["_document"]).keys() == {"_id", "a"}


def test_a_field_in_a_maps_values_is_not_said_to_be_dropped(alluvium, table):
    alluvium.land(
        [{"id": 1, "m": {"u": {"a": 1, "card": "S"}}}], table, "--schema", "m map<string,struct<a:long,card:string>>"
    )
    assert "drop the whole map" in alluvium.run("rewrite", table, "--drop", "m.card", code=1).stderr


@pytest.mark.parametrize("drop", [[], ["--drop", "p"]])
def test_a_partition_with_another_expression_is_worked_out_anew(alluvium, table, drop):
    before = ["--partition-by", "p=day(at)"]
    alluvium.land(ORDERS[:1], table, *before)
    alluvium.run("rewrite", table, "--partition-by", "p=month(at)", *drop)
    alluvium.land(ORDERS[1:], table, *before)
    assert [row["p"] for row in rows(table)] == [6, 6]


def test_a_released_tables_pipeline_goes_on_after_new_partitions(alluvium, tmp_path):
    table = shutil.copytree(ROOT / "tests/data/format-1/append", tmp_path / "old", copy_function=shutil.copy)
    alluvium.run("rewrite", table, "--partition-by", "id")
    assert alluvium.land([{"id": 9, "at": ORDERS[0]["at"]}], table, "--partition-by", "day=date(at)")["rows"] == 1


def test_a_field_with_a_dot_in_its_name_is_dropped(alluvium, table):
    alluvium.land([{"id": 1, "a.b": "x"}], table)
    alluvium.run("rewrite", table, "--drop", "a.b")
    assert rows(table) == [{"id": 1}]


def test_a_key_with_many_spellings_does_not_become_text(alluvium, table):
    alluvium.land(ORDERS, table, "--key", "at")
    assert "many spellings" in alluvium.run("rewrite", table, "--schema", "at string", code=1).stderr


def test_a_float_keys_marker_outlives_its_widening(alluvium, table):
    options = [*MIRROR, "--schema", "id float"]
    alluvium.land([change("c", {"id": 0.1}, 10), change("c", {"id": 0.2}, 11)], table, *options)
    alluvium.land([change("d", {"id": 0.2}, 20)], table, *options)
    alluvium.run("rewrite", table, "--schema", "id double")
    alluvium.land([change("u", {"id": 0.2}, 15), change("u", {"id": 0.1}, 21)], table, *options)
    assert ids(table) == [0.1]


@pytest.mark.parametrize("options", [["--drop", "_document"], ["--rename", "_document=doc"], ["--rename", "_id=id"]])
def test_what_a_mongodb_mirror_needs_is_left_alone(alluvium, table, options):
    alluvium.land([document("c", 1, after={"_id": 1, "a": 1})], table, *MIRROR)
    assert "its own columns" in alluvium.run("rewrite", table, *options, code=1).stderr
