"""`erase`: the matching rows go, with every copy of them."""

import contextlib
import itertools
import json
import random
import time

import pytest
from support.changes import change
from support.program import lines, numbered, wait_until
from support.readers import count, ids, letters, rows
from support.stored import holders

CDC = ["--cdc", "debezium", "--envelope", "keyed"]
ADA, FORMER, NAME = "ada@example.com", "countess@example.com", "Lovelace"


def person(id, email, name="Somebody", **more):
    return {"id": id, "email": email, "name": name, **more}


def fill(alluvium, lake, *options):
    """A mirror that has her in its files, its feed, its history, its dead letters and its deleted rows."""
    options = [*CDC, "--change-feed", "on", "--history", lake / "history", "--schema", "id long", *options]
    for events in [
        [change("c", person(1, FORMER, NAME), 10), change("c", person(2, "bob@example.com"), 11)],
        [change("u", person(1, ADA, NAME), 20), change("c", person(3, "carol@example.com"), 21)],
        [
            change("c", person("bad", ADA, NAME), 30),
            change("c", person("worse", "eve@example.com"), 31),
            change("u", person(2, "bob"), 32),
        ],
        [change("c", person(4, ADA, NAME * 200), 40), change("d", {"id": 4}, 41), change("d", {"id": 3}, 42)],
    ]:
        alluvium.land(events, lake / "people", *options)
    return options


@pytest.mark.parametrize(
    "options", [[], ["--deletion-vectors", "off"], ["--partition-by", "name"], ["--deletes", "mark"]]
)
def test_no_stored_byte_holds_her_and_the_table_goes_on(alluvium, tmp_path, options):
    lake, table = tmp_path / "lake", tmp_path / "lake/people"
    options = fill(alluvium, lake, *options)
    before = holders(lake, "")
    rehearsal = alluvium.run("erase", table, "--match", f"email={ADA}", "--now", "--dry-run").stdout
    assert "Time travel" in rehearsal and holders(lake, "") == before
    done = alluvium.run("erase", table, "--match", f"email={ADA}", "--now", "--receipt", "receipt.json").stdout
    assert "Time travel" in done and not holders(lake, ADA, FORMER, NAME)
    assert [row["id"] for row in rows(table) if not row.get("_deleted")] == [2]
    assert set(ids(lake / "history")) == {2, 3} and len(letters(table)) == 1
    receipt = (tmp_path / "receipt.json").read_text()
    assert "example" not in receipt and all(it["rows_removed"] for it in json.loads(receipt)["tables"])

    replayed = [change("u", person(1, ADA, NAME), 20), change("u", person(3, "late"), 22)]
    alluvium.land([*replayed, change("c", person(5, "new"), 50)], table, *options)
    assert [row["id"] for row in rows(table) if not row.get("_deleted")] == [2, 5]
    assert not holders(lake, ADA)


def test_a_plain_erasure_says_when_the_copies_expire_and_can_be_hastened(alluvium, tmp_path):
    lake, table = tmp_path / "lake", tmp_path / "lake/people"
    fill(alluvium, lake)
    assert "expire by 20" in alluvium.run("erase", table, "--match", f"email={ADA}").stdout
    assert ids(table) == [2] and holders(lake, ADA) and not alluvium.status(table)["masked_share"]
    alluvium.run("vacuum", table, "--retain", "0s", "--force")
    assert holders(lake, ADA)
    alluvium.run("erase", table, "--match", f"email={ADA}", "--now")
    assert not holders(lake, ADA) and ids(table) == [2]


def test_it_can_be_killed_and_run_again(alluvium, tmp_path):
    def entries(lake):
        return sum(len(list((lake / name / "_delta_log").glob("*.json"))) for name in ("people", "history"))

    rng = random.Random(0)
    for round in range(4):
        lake = tmp_path / f"lake{round}"
        fill(alluvium, lake, "--partition-by", "email")
        command = ["erase", lake / "people", "--match", f"email={ADA}", "--now"]
        for _ in range(4):
            files, steps = entries(lake), rng.randint(1, 4)
            process = alluvium.start(*command)
            while process.poll() is None and entries(lake) < files + steps:
                time.sleep(0.001)
            process.kill()
            process.wait()
            assert 2 in ids(lake / "people")
        alluvium.run(*command)
        assert not holders(lake, "ada@", "ada%", "countess", NAME) and ids(lake / "people") == [2]


def test_what_killed_writes_have_left_in_a_folder_goes_too(alluvium, tmp_path):
    lake, table = tmp_path / "lake", tmp_path / "lake/people"
    options = fill(alluvium, lake, "--partition-by", "email")
    entries = sorted((table / "_delta_log").glob("*.json"))
    left = [
        entries[1].name,
        f"{len(entries):020}.json",
        f"{len(entries) - 1:020}.checkpoint.parquet",
        ".alluvium/markers-1.json",
        ".alluvium/deleted-1.json",
        "../email=ada%40example.com/cut-short.parquet",
    ]
    for round in range(2):
        for name in left:
            path = table / "_delta_log" / f"{name}#1"
            path.parent.mkdir(exist_ok=True)
            path.write_text(ADA)
        alluvium.run("erase", table, "--match", f"email={ADA}", "--now")
        assert not holders(lake, "ada@", "ada%") and ids(table) == [2], round
        left[1] = f"{len(list(entries[0].parent.glob('*.json'))):020}.json"
    alluvium.land([change("c", person(5, "new"), 50)], table, *options)
    assert ids(table) == [2, 5]


def test_a_write_whose_staging_file_is_deleted_is_made_again(alluvium, table):
    worker = alluvium.start("ingest", "-", table, "--flush-messages", "1")
    sent, deleted = 0, {".json#1": 0, ".parquet#1": 0}
    while min(deleted.values()) < 3:
        worker.stdin.write(lines(numbered(sent, sent + 1)))
        worker.stdin.flush()
        entry, sent = table / "_delta_log" / f"{sent:020}.json", sent + 1
        left = dict.fromkeys(deleted, 1)
        while not entry.exists():
            assert worker.poll() is None, worker.communicate()
            for kind, staged in zip(deleted, [[entry.with_suffix(".json#1")], table.glob("*#1")], strict=True):
                for path in itertools.islice(staged, left[kind]):
                    with contextlib.suppress(FileNotFoundError):
                        path.unlink()
                        deleted[kind], left[kind] = deleted[kind] + 1, 0
    worker.communicate()
    assert worker.returncode == 0 and ids(table) == list(range(sent))


def test_a_running_writer_goes_on_past_its_next_checkpoints(alluvium, table):
    worker = alluvium.start("ingest", "-", table, "--flush-messages", "1", "--partition-by", "user")
    worker.stdin.write(lines([{"id": -1, "user": "lovelace"}, *numbered(0, 110, user="other")]))
    worker.stdin.flush()
    wait_until(lambda: count(table) == 111)
    alluvium.run("erase", table, "--match", "user=lovelace", "--now")
    worker.communicate(lines(numbered(110, 220, user="other")))
    assert worker.returncode == 0 and ids(table) == list(range(220)) and not holders(table, "lovelace")


def test_positions_survive_and_rescued_and_nested_values_match(alluvium, tmp_path, table):
    source = tmp_path / "in.jsonl"
    source.write_bytes(lines({"id": id, "user": {"n": n}} for id, n in enumerate([7, 70, "seven", 8, 7.5])))
    alluvium.ingest(source, table, "--schema", "user struct<n: long>")
    alluvium.run("erase", table, "--match", "user.n=7", "user.n=seven", "--now")
    assert ids(table) == [1, 3, 4] and not holders(table, "seven")
    assert alluvium.ingest(source, table, "--schema", "user struct<n: long>")["rows"] == 0


def test_many_tables_are_searched_and_a_hashed_column_by_its_values(alluvium, tmp_path):
    key, path = {"ALLUVIUM_HASH_KEY": "k" * 32}, tmp_path / "lake/{table}"
    events = [change("c", person(id, email), id, table=name) for name in "ab" for id, email in [(1, ADA), (2, "bob")]]
    alluvium.land([*events, change("c", {"id": 1}, 3, table="c")], path, *CDC, "--hash", "email", env=key)
    assert "ALLUVIUM_HASH_KEY" in alluvium.run("erase", path, "--match", f"email={ADA}", code=1).stderr
    alluvium.run("erase", path, "--match", f"email={ADA}", env=key)
    assert [ids(tmp_path / "lake" / name) for name in "abc"] == [[2], [2], [1]]


def test_on_s3(alluvium, remote):
    alluvium.land([person(1, ADA), person(2, "bob")], remote, "--key", "id")
    alluvium.run("erase", remote, "--match", "id=1", "--now")
    assert ids(remote) == [2]


@pytest.mark.parametrize(
    ("match", "code", "words"), [("email=", 2, "a value"), ("email", 2, "COLUMN=VALUE"), ("emial=a", 1, 'mean "email"')]
)
def test_an_empty_or_unknown_match_is_refused(alluvium, table, match, code, words):
    alluvium.land([person(1, "a")], table)
    assert words in alluvium.run("erase", table, "--match", match, code=code).stderr and ids(table) == [1]


@pytest.mark.parametrize("path", ["public/a", "public/{table}", "{schema}/{table}"])
def test_one_of_many_tables_loses_its_own_dead_letters_and_no_other(alluvium, tmp_path, path):
    lake, options = tmp_path / "lake", [*CDC, "--schema", "id long"]
    events = [change("c", person(id, ADA), 1, table="a") for id in (1, "bad")]
    events += [change("c", {"id": id, "seen": ADA}, 2, table="b", schema="other") for id in (1, "bad")]
    alluvium.land(events, lake / "{schema}/{table}", *options)
    alluvium.run("erase", lake / path, "--match", f"email={ADA}", "--now")
    kept = [] if path.startswith("{") else [str(lake / "other/b")]
    assert [letter["table"] for letter in letters(lake)] == kept and not holders(lake / "public", ADA)


def test_dead_letters_are_erased_from_every_place_that_they_went_to(alluvium, tmp_path):
    lake = tmp_path / "lake"
    for place in [[], ["--dead-letters", lake / "first"], ["--dead-letters", lake / "second"]]:
        alluvium.land([person(1, "bob"), person("bad", ADA)], lake / "t", "--key", "id", "--schema", "id long", *place)
    alluvium.run("erase", lake / "t", "--match", f"email={ADA}", "--now")
    assert not holders(lake, ADA)


def test_a_dead_letter_is_found_by_a_transform_or_an_old_name(alluvium, table):
    options = ["--key", "id", "--schema", "id long", "--transform", "owner: user.n"]
    alluvium.land([{"id": 1, "user": {"n": 7}}, {"id": "x", "user": {"n": 7}, "note": NAME}], table, *options)
    alluvium.land([{"id": 2, "user": {"n": 8}}, {"id": "y", "user": {"n": 8}, "note": FORMER}], table, *options)
    alluvium.land([{"id": "z", "user": {"n": 9}}], table, *options, code=1)
    alluvium.run("erase", table, "--match", "owner=7", "--now")
    assert not holders(table, NAME) and len(letters(table)) == 2
    alluvium.run("rewrite", table, "--rename", "user=person")
    alluvium.run("erase", table, "--match", "person.n=8", "--now")
    assert not holders(table, FORMER) and len(letters(table)) == 1


def test_a_dead_letter_that_lacks_the_field_is_found_by_its_key(alluvium, table):
    alluvium.land([change("c", {"id": 1, "email": ADA}, 1), change("c", {"id": 2, "email": "b"}, 2)], table, *CDC)
    broken = [change("x", {"id": id, "name": name}, 3) for id, name in [(1, NAME), (2, "Bob")]]
    alluvium.land(broken, table, *CDC, code=1)
    assert len(letters(table)) == 2
    alluvium.run("erase", table, "--match", f"email={ADA}", "--now")
    assert not holders(table, NAME) and len(letters(table)) == 1


def test_a_dead_letter_that_cannot_tell_is_left_and_reported(alluvium, tmp_path, table):
    source = tmp_path / "in.csv"
    source.write_text("id,name\n7,a\n8,b\n7,one,too many\n")
    alluvium.ingest(source, table)
    done = alluvium.run("erase", table, "--match", "id=7", "--now", code=1)
    assert "1 dead letter" in done.stdout and ids(table) == [8] and len(letters(table)) == 1


@pytest.mark.parametrize("match", ["price=7.499", "name=a ", "id=1,2"])
def test_a_value_that_is_only_near_erases_nothing(alluvium, table, match):
    alluvium.land([{"id": 1, "name": "a", "price": 7.5}], table, "--schema", "price decimal(9,2)")
    assert "No row matches" in alluvium.run("erase", table, "--match", match).stdout and ids(table) == [1]


def test_a_derived_partitions_value_matches_and_vacuumed_files_lose_their_statistics(alluvium, table):
    records = [{"id": id, "at": f"2026-01-0{id}T08:00:00Z", "name": name} for id, name in [(1, NAME), (2, "Bob")]]
    for record in records * 2:
        alluvium.land([record], table, "--partition-by", "day=date(at)")
    alluvium.run("erase", table, "--match", "day=2026-01-01")
    alluvium.run("vacuum", table, "--retain", "0s", "--force")
    alluvium.run("erase", table, "--match", "id=1", "--now")
    assert ids(table) == [2, 2] and not holders(table, NAME)
