"""Options that were forgotten or misspelt, and `--dry-run`."""

import json
import re
import shlex
import shutil

import pytest
from support.captures import MIRROR
from support.changes import change
from support.kafka import Topic
from support.program import ROOT, lines, numbered
from support.readers import count, delta, exists, ids, letters, rows

MASK = "card: join('', ['****', substr(card, `12`, `4`)])"
CARD = "4111111111111234"
SALE = {"id": 1, "type": "purchase", "card": CARD, "user": {"email": "a@b"}, "placed": "2024-06-15T10:00:00Z"}


def holds(folder, text):
    return any(text.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--where", 'type == "purchase"'], "'purchase', in single quotes"),
        (["--where", "id == true"], "`true`, in backticks"),
        (["--where", "tpye == 'purchase'"], 'did you mean "type"'),
        (["--drop", "user.emial"], 'did you mean "user.email"'),
        (["--drop", "after.card"], 'did you mean "card"'),
        (["--drop", "email"], 'did you mean "user.email"'),
        (["--schema", "plased timestamp"], 'did you mean "placed"'),
        (["--transform", "mail: user.emial"], 'did you mean "user.email"'),
        (["--partition-by", "day=date(plased)"], 'did you mean "placed"'),
    ],
)
def test_a_slip_stops_before_anything_is_acknowledged(alluvium, table, queue, options, words):
    queue.send([SALE] * 3)
    assert words in alluvium.ingest(queue, table, "--drain", *options, code=1)["log"]
    assert queue.sizes() == (3, 0) and not exists(table)


def test_a_name_is_doubted_only_until_it_is_remembered(alluvium, table):
    alluvium.land([SALE], table, "--drop", "cards", code=1)
    alluvium.land([SALE], table, "--drop", "cards", "--reconfigure")
    alluvium.land([SALE | {"id": 2}], table, "--drop", "cards")
    assert ids(table) == [1, 2]


@pytest.mark.parametrize(
    "options",
    [["--drop", "ip"], ["--drop", "password"], ["--transform", "cards: card", "--schema", "cards string"]],
    ids=["short", "far", "computed"],
)
def test_other_absent_names_are_no_slips(alluvium, table, options):
    assert alluvium.land([SALE], table, *options)["rows"] == 1


def test_a_format_1_table_accepts_the_options_that_it_is_first_opened_with(alluvium, tmp_path):
    table = shutil.copytree(ROOT / "tests/data/format-1/sqs", tmp_path / "old", copy_function=shutil.copy)
    alluvium.land([SALE], table, "--drop", "cards")
    assert "--drop cards" in alluvium.land([SALE | {"id": 2}], table, code=1)["log"]


@pytest.mark.parametrize("name", ["ALLUVIUM_DORP", "ALLUVIUM_DROPS", "alluvium_drop"])
def test_a_near_miss_of_a_variable_is_wrong_usage(alluvium, table, name):
    assert "ALLUVIUM_DROP?" in alluvium.run("ingest", "-", table, env={name: "card"}, code=2).stderr
    alluvium.run("ingest", "-", table, env={"ALLUVIUM_PORT": "tcp://127.0.0.1:1", "ALLUVIUM_RETAIN": "1d"})


@pytest.mark.parametrize("table", ["s3:/lake/t", "s3:lake/t", "s3//lake/t", "s3:/lake/{topic}"])
def test_a_mistyped_url_is_no_folder(alluvium, tmp_path, table):
    assert "s3://lake" in alluvium.run("ingest", "-", table, code=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_two_schemas_tables_of_one_name_are_not_merged(alluvium, table):
    other = change("c", {"id": 1}, 2, schema="sales") | {"topic": "pg.sales.t"}
    log = alluvium.land([change("c", {"id": 1}, 1), other], table / "{db}/{table}", *MIRROR, code=1)["log"]
    assert "{schema}" in log and not exists(table / "shop/t")


def write(folder, text):
    (folder / "pipelines.toml").write_text(text)
    return "pipelines.toml"


def test_two_pipelines_on_one_queue_are_refused(alluvium, tmp_path, queue):
    text = f'[pipelines.a]\nsource = "{queue}"\ntable = "a"\n[pipelines.b]\nsource = "{queue.url}"\ntable = "b"'
    assert "its own queue" in alluvium.run("run", write(tmp_path, text), "--check", code=2).stderr


@pytest.mark.parametrize("path", ["", "{topic}"])
def test_a_run_that_lacks_a_drop_or_a_transform_is_refused(alluvium, table, path):
    options, table = ["--envelope", "keyed"], table / path
    both = [*options, "--drop", "user.email", "--transform", MASK]

    def land(id, *options, **expected):
        return alluvium.land([{"topic": "t", "value": SALE | {"id": id}}], table, *options, **expected)["log"]

    land(1, *both)
    assert f"--drop user.email --transform {shlex.quote(MASK)}".replace("'\"'\"'", r"'\''") in land(2, *options, code=1)
    # Another pipeline must drop what is dropped, and has its own transforms.
    assert "--transform" not in land(3, *options, "--name", "other", code=1)
    land(4, *options, "--name", "other", "--drop", "user")
    land(5, *options, "--reconfigure")
    land(6, *options)
    assert ids(str(table).replace("{topic}", "t")) == [1, 4, 5, 6]


def test_a_redrive_has_the_remembered_options_and_its_own_on_top(alluvium, table):
    options = ["--transform", MASK, "--transform", "kind: type", "--drop", "user", "--schema", "id long not null"]
    alluvium.land([SALE, SALE | {"id": "two"}], table, *options)
    remembered = delta(table).metadata().configuration["alluvium.pipelines"]
    alluvium.run("redrive", table, "--transform", "id: `2`", "--transform", "kind: 'late'", "--drop", "placed")
    second = rows(table)[1]
    assert (second["card"], second["kind"], second["placed"]) == ("****1234", "late", None)
    assert delta(table).metadata().configuration["alluvium.pipelines"] == remembered


def test_each_pipelines_letters_get_its_own_options(alluvium, table):
    reject = ["--schema-changes", "reject"]
    alluvium.land([{"id": 0, "by": "none"}], table)
    for id, name in enumerate("ab", 1):
        options = ["--name", name, "--transform", f"by: '{name}'", *reject]
        alluvium.land([{"id": id, "new": 1}], table, *options, code=1)
    alluvium.run("redrive", table, "--schema-changes", "follow")
    assert [row["by"] for row in rows(table)] == ["none", "a", "b"]


@pytest.mark.parametrize("cause", [["--schema-changes", "reject"], ["--envelope", "records"]])
def test_the_suggested_redrive_lands_the_letters(alluvium, tmp_path, table, cause):
    alluvium.land([{"id": 0, "card": CARD}], table, "--transform", MASK)
    (tmp_path / "more").write_bytes(lines([SALE]))
    said = alluvium.run("ingest", "more", table, "--transform", MASK, *cause, code=1).stdout
    command = shlex.split(re.search(r"once fixed: +alluvium (.+)", said)[1])
    assert cause[1] not in command
    alluvium.run(*command)
    assert [row["card"] for row in rows(table)] == ["****1234"] * 2 and letters(table) == []


def test_a_secret_is_not_remembered_and_a_redrive_takes_it_from_the_file(alluvium, tmp_path, table):
    (tmp_path / "input").write_bytes(lines([SALE, SALE | {"id": 2, "n": "x"}, SALE | {"id": 3, "n": 1}]))
    text = f"""[pipelines.sales]\nsource = "input"\ntable = "{table}"\nschema = "n long"\nschema-changes = "reject"
        transform = ["card: length(join('', ['${{SALT}}', card]))"]"""
    salt = {"SALT": "pepper-7"}
    alluvium.run("run", write(tmp_path, text), env=salt)
    assert not holds(table, "pepper-7") and len(letters(table)) == 1
    assert "FILE.toml" in alluvium.run("redrive", table, "--schema-changes", "follow", code=1).stderr
    assert "has no pipeline" in alluvium.run("redrive", "pipelines.toml", "sale", env=salt, code=2).stderr
    alluvium.run("redrive", "pipelines.toml", "sales", "--schema-changes", "follow", env=salt)
    assert [row["card"] for row in rows(table)] == [24] * 3


def test_what_is_left_out_is_counted(alluvium, table):
    assert alluvium.land(numbered(0, 5), table / "plain", "--where", "id > `2`")["filtered"] == 3
    events = [change("c", {"id": id}, id, table=name) for id, name in enumerate("aabb", 1)]
    report = alluvium.land(events, table / "{table}", *MIRROR, "--exclude", "b", "--where", "id > `1`")
    assert (report["filtered"], report["rows"]) == (3, 1)


def test_a_dry_run_shows_the_table_and_writes_nothing(alluvium, tmp_path, table):
    (tmp_path / "input").write_bytes(lines([SALE, SALE | {"type": "view"}, "broken"]))
    options = ["--where", "type == 'purchase'", "--drop", "card", "--partition-by", "day=date(placed)"]
    said = alluvium.run("ingest", "input", table, *options, "--dry-run").stdout
    for words in ["placed timestamp", "day=date(placed)", "a@b", "1 row would land: 1 filtered out, 1 dead letter"]:
        assert words in said
    assert CARD not in said and not table.exists()


def test_a_dry_run_leaves_a_queue_as_it_was(alluvium, s3, remote, queue):
    queue.send(numbered(0, 150))
    assert "100 rows would land" in alluvium.run("ingest", queue, remote, "--dry-run").stdout
    assert queue.sizes() == (150, 0) and {request.kind for request in s3.requests} <= {"get", "head", "list"}


def test_a_dry_run_leaves_a_topics_group_alone(alluvium, table, cluster):
    topic = Topic(cluster)
    topic.put(numbered(0, 2))
    alluvium.ingest(topic, table, "--drain")
    topic.put(numbered(2, 5))
    assert "3 rows would land" in alluvium.run("ingest", topic, table, "--group", "g", "--dry-run").stdout
    assert count(table) == 2 and topic.reported("g")[0] < 0


def test_a_files_check_contacts_nothing_and_its_dry_run_does(alluvium, tmp_path, sqs):
    (tmp_path / "input").write_text(json.dumps(SALE))
    text = '[pipelines.a]\nsource = "input"\ntable = "a"\n[pipelines.b]\nsource = "sqs://missing"\ntable = "b"'
    assert "No source or table was contacted" in alluvium.run("run", write(tmp_path, text), "--check").stdout
    done = alluvium.run("run", "pipelines.toml", "--dry-run", code=1)
    assert "1 row would land" in done.stdout and "missing" in done.stderr and not (tmp_path / "a").exists()


@pytest.mark.parametrize("where", ["""contains(["purchase", "refund"], type)""", 'type == "user"'])
def test_text_in_double_quotes_is_caught_in_a_list_and_beside_an_object_of_its_name(alluvium, table, where):
    assert "in single quotes" in alluvium.land([SALE], table, "--where", where, code=1)["log"]


def test_an_index_in_a_dropped_path_is_a_slip(alluvium, table):
    log = alluvium.land([{"items": [{"card": CARD}]}], table, "--drop", "items[0].card", code=1)["log"]
    assert 'did you mean "items.card"' in log


@pytest.mark.parametrize(
    "options",
    [
        ["--rename", "pan=card", "--drop", "card"],
        ["--rename", "card=pan", "--drop", "card"],
        ["--rename", "card=pan", "--transform", "card: 'xx'"],
    ],
)
def test_a_rename_does_not_get_a_field_past_its_drop_or_its_mask(alluvium, table, options):
    assert "add --drop pan" in alluvium.land([{"id": 1, "pan": CARD}], table, *options, code=1)["log"]
    assert not exists(table)


def test_a_drop_must_have_a_columns_former_name_too(alluvium, table):
    alluvium.land([{"id": 1, "pan": "none"}], table)
    alluvium.run("rewrite", table, "--rename", "pan=card")
    assert "add --drop pan" in alluvium.land([{"id": 2, "pan": CARD}], table, "--drop", "card", code=1)["log"]
    alluvium.land([{"id": 2, "pan": CARD}], table, "--drop", "card,pan")
    assert [row["card"] for row in rows(table)] == ["none", None]


def test_a_dry_run_shows_the_type_that_a_column_would_get(alluvium, table):
    alluvium.land([{"id": 1, "v": 1}], table)
    said = alluvium.run("ingest", "-", table, "--dry-run", stdin=lines([{"id": 2, "v": 1.5}])).stdout
    assert "change v from long to double" in said and "id long, v double\n" in said and " 1.5" in said


def test_a_redrive_says_when_the_table_remembers_nothing(alluvium, tmp_path):
    table = shutil.copytree(ROOT / "tests/data/format-1/letters", tmp_path / "old", copy_function=shutil.copy)
    assert "with the pipeline's options" in alluvium.run("status", table).stdout
    assert "remembers no options" in alluvium.run("redrive", table, "--dry-run").stderr
