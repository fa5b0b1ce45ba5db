"""`erase`: the matching rows go, with every copy of them."""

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
