"""Objects on a real S3 server, listed or announced, and the ledger that they share with local files."""

import gzip
import io
import random
from urllib.parse import quote_plus

import pyarrow
import pyarrow.parquet
import pytest
from support.bucket import Bucket, notification, through_eventbridge, through_sns
from support.function import LANDED
from support.program import lines, numbered
from support.readers import Remote, actions, count, ids, letters, query, rows
from support.watch import PROMPTLY, stop, while_running

ANNOUNCED = ["--objects", "--drain"]


@pytest.fixture
def bucket(s3, s3_client):
    return Bucket(s3_client)


def parquet(records, **options):
    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), out, **options)
    return out.getvalue()


def counted(table):
    """How many rows there are, and how many ids."""
    return tuple(query(table, "select count(*) as n, count(distinct id) as ids from t").to_pylist()[0].values())


def test_a_prefix_lands_once_with_one_get_for_each_object(alluvium, s3, bucket, table):
    bucket.put("in/a.json", numbered(0, 2))
    bucket.put("in/deep/b.json.gz", gzip.compress(lines(numbered(2, 4))))
    bucket.put("in/c.csv", b"id\n4\n5\n")
    bucket.put("in/from-athena", parquet(numbered(6, 8)))
    for key in ["inner/a.json", "in/_SUCCESS", "in/_temporary/a.json", "in/.a.crc"]:
        bucket.put(key, numbered(90, 91))
    bucket.put("in/empty.json", b"")
    bucket.put("in/folder/", b"")
    alluvium.ingest(f"{bucket}/in", table, "--drain")
    assert (ids(table), letters(table), len(bucket.gets(s3))) == (list(range(8)), [], 4)

    s3.take()
    assert alluvium.ingest(f"{bucket}/in/", table, "--drain")["commits"] == 0
    bucket.put("in/0.json", numbered(8, 9))
    alluvium.ingest(f"{bucket}/in/*.json", table, "--drain")
    assert (ids(table), len(bucket.gets(s3))) == (list(range(9)), 1)


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("x/*.json.gz", [0]), ("x/**/*.json.gz", [0, 2]), ("*/a.json", [1, 3]), ("x/a.json", [1]), ("x/?", [2])],
)
def test_a_pattern_chooses_the_same_objects_as_files(alluvium, bucket, tmp_path, pattern, expected):
    for number, key in enumerate(["x/a.json.gz", "x/a.json", "x/y/b.json.gz", "z/a.json"]):
        body = (gzip.compress if key.endswith(".gz") else bytes)(lines([{"id": number}]))
        bucket.put(key, body)
        (tmp_path / "in" / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / key).write_bytes(body)
    alluvium.ingest(f"{bucket}/{pattern}", tmp_path / "objects", "--drain")
    alluvium.ingest(f"in/{pattern}", tmp_path / "files")
    assert ids(tmp_path / "objects") == ids(tmp_path / "files") == expected


@pytest.mark.parametrize("options", [[], ["--partition-by", "region"], ["--key", "id"]])
def test_folders_give_columns(alluvium, bucket, table, options):
    bucket.put("region=eu/month=01/a.json", [{"id": 0}, {"id": 1, "region": "own"}])
    bucket.put("region=a%2Fb/month=12/a.csv", b"id\n2\n")
    bucket.put("region=__HIVE_DEFAULT_PARTITION__/month=02/a.parquet", parquet([{"id": 3}]))
    bucket.put("region=us/month=03/a.parquet", parquet([{"id": 4}]))
    alluvium.ingest(bucket, table, "--drain", *options)
    found = [(row["region"], row["month"]) for row in rows(table)]
    assert found == [("eu", 1), ("own", 1), ("a/b", 12), (None, 2), ("us", 3)]


def test_a_folder_in_the_prefix_gives_its_column_too(alluvium, bucket, table):
    bucket.put("region=eu/a.json", [{"id": 0}])
    alluvium.ingest(f"{bucket}/region=eu", table, "--drain")
    assert rows(table) == [{"id": 0, "region": "eu"}]


def test_a_wrong_prefix_pattern_or_bucket_is_named(alluvium, bucket, table):
    bucket.put("in/a.json", numbered(0, 1))
    assert "check the prefix" in alluvium.ingest(f"{bucket}/out", table, "--drain")["log"]
    assert "pattern" in alluvium.ingest(f"{bucket}/in/*.csv", table, "--drain")["log"]
    assert "no-such-bucket" in alluvium.run("ingest", "s3://no-such-bucket/in", table, "--drain", code=1).stderr
    assert "in/a.json" in alluvium.run("ingest", bucket, table, "--check").stdout
    assert "id" in alluvium.run("ingest", bucket, table, "--dry-run", "--drain").stdout
    assert count(table) == 0


def test_without_drain_it_watches_and_says_what_that_costs(alluvium, bucket, table):
    worker = alluvium.start("ingest", bucket, table, *PROMPTLY)
    for number, key in enumerate(["b.json", "a.json"]):
        bucket.put(key, [{"id": number}])
        while_running([worker], lambda number=number: count(table) > number)
    assert "a month" in stop(worker)
    assert ids(table) == [0, 1]


def test_every_kind_of_notification_lands_its_object_once(alluvium, s3, bucket, queue, table):
    keys = ["a b+c.json", "é/100%.json", "x y+z#?.json", "_incoming/a.json", "x y/[1]*.json"]
    sent = [bucket.put(key, [{"id": number}]) for number, key in enumerate(keys)]
    messages = [
        {"Records": sent[0]["Records"] + sent[3]["Records"]},
        through_sns(sent[1]),
        through_eventbridge(sent[2], keys[2]),
        through_sns(through_eventbridge(sent[4], quote_plus(keys[4]))),
    ]
    test = {"Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": bucket.name}
    removed = notification(bucket.name, {"key": "old.json"}, "ObjectRemoved:Delete")
    queue.send([*messages, test, through_sns(test), removed, through_eventbridge(sent[0], "x", "Object Deleted")])
    alluvium.ingest(queue, table, *ANNOUNCED)
    # The key that EventBridge has encoded is first tried as it is.
    assert (ids(table), letters(table), queue.size(), len(bucket.gets(s3))) == (list(range(5)), [], 0, 6)

    queue.send(messages + sent + sent)
    alluvium.ingest(queue, table, *ANNOUNCED)
    alluvium.ingest(bucket, table, "--drain")
    assert (ids(table), letters(table), queue.size()) == (list(range(5)), [], 0)


def test_a_message_that_names_no_readable_object_is_a_dead_letter(alluvium, bucket, queue, table):
    odd = [notification(bucket.name, {"key": key}) for key in ["a//b.json", "a/../b.json", "a%01.json"]]
    queue.send([bucket.put("a.json", numbered(0, 1)), {"id": 7}, "junk", *odd])
    alluvium.ingest(queue, table, *ANNOUNCED)
    errors = [letter["error"] for letter in letters(table)]
    assert (ids(table), queue.size(), len(errors), sum("--objects" in it for it in errors)) == ([0], 0, 5, 2)
    alluvium.run("redrive", table, code=1)
    assert (ids(table), len(letters(table))) == ([0], 5)
    alluvium.run("redrive", table, "--discard")
    assert letters(table) == []


def test_a_backfill_can_overlap_the_notifications(alluvium, bucket, queue, remote):
    sent = [bucket.put(f"{number:02}.json", numbered(number * 2, number * 2 + 2)) for number in range(40)]
    queue.send(sent[:9:-1])
    racers = [
        alluvium.start("ingest", *source, remote, "--drain", "--flush-messages", 10)
        for source in [[bucket], [queue, "--objects"]]
    ]
    assert [(racer.communicate()[1].decode(), racer.returncode)[racer.returncode == 0] for racer in racers] == [0, 0]
    assert (ids(remote), queue.size()) == (list(range(80)), 0)


def test_an_overwritten_object_is_a_new_one(alluvium, bucket, queue, table):
    first = bucket.put("a.json", [{"id": 0}])
    alluvium.ingest(bucket, table, "--drain")
    missed, last = bucket.put("a.json", [{"id": 1}]), bucket.put("a.json", [{"id": 2}])
    queue.send([first, missed, last, missed])
    alluvium.ingest(queue, table, *ANNOUNCED)
    [letter] = letters(table)
    assert (ids(table), letter["source"], "overwritten" in letter["error"]) == ([0, 2], f"{bucket}/a.json", True)
    alluvium.run("redrive", table)
    assert (ids(table), letters(table)) == ([0, 2], [])


def test_each_announced_version_lands(alluvium, bucket, queue, table):
    bucket.client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    queue.send([bucket.put("a.json", [{"id": number}]) for number in range(3)])
    alluvium.ingest(queue, table, *ANNOUNCED)
    alluvium.ingest(bucket, table, "--drain")
    assert (ids(table), letters(table)) == ([0, 1, 2], [])


def test_an_object_that_is_gone_is_one_dead_letter_until_it_is_back(alluvium, bucket, queue, table):
    landed, gone = bucket.put("a.json", [{"id": 0}]), bucket.put("b c.csv", b"id\n1\n")
    bucket.delete("b c.csv")
    queue.send([landed, gone, gone])
    alluvium.ingest(queue, table, *ANNOUNCED)
    bucket.delete("a.json")
    queue.send([landed, gone])
    alluvium.ingest(queue, table, *ANNOUNCED)
    alluvium.run("redrive", table, code=1)
    assert [(it["source"], "gone" in it["error"]) for it in letters(table)] == [(f"{bucket}/b c.csv", True)]
    queue.send([bucket.put("b c.csv", b"id\n1\n")])
    alluvium.run("redrive", table)
    alluvium.ingest(queue, table, *ANNOUNCED)
    assert (ids(table), letters(table), queue.size()) == ([0, 1], [], 0)


def test_an_archived_object_lands_by_a_redrive_once_it_is_restored(alluvium, s3, bucket, table):
    bucket.put("a.json", [{"id": 0}])
    bucket.put("cold.json", [{"id": 1}])
    s3.fault = lambda it: (403, b"<Error><Code>InvalidObjectState</Code></Error>") if "/cold" in it.path else None
    for _ in range(2):
        alluvium.ingest(bucket, table, "--drain")
    assert ["archived" in letter["error"] for letter in letters(table)] == [True]
    s3.fault = lambda request: None
    alluvium.run("redrive", table)
    alluvium.ingest(bucket, table, "--drain")
    assert (ids(table), letters(table)) == ([0, 1], [])


def test_an_object_that_may_not_be_read_stops_the_run_and_keeps_its_message(alluvium, s3, bucket, queue, table):
    queue.send([bucket.put("secret.json", [{"id": 0}])])
    s3.fault = lambda it: (403, b"<Error><Code>AccessDenied</Code></Error>") if "/secret" in it.path else None
    assert "secret.json" in alluvium.run("ingest", queue, table, *ANNOUNCED, code=1).stderr
    assert (count(table), letters(table), queue.size()) == (0, [], 1)


@pytest.mark.parametrize("key", ["b.json.gz", "members.gz", "b.csv.gz", "b.parquet"])
def test_a_sound_copy_of_a_damaged_object_doubles_nothing(alluvium, bucket, table, key):
    records = numbered(1, 3000)
    whole = {
        "b.json.gz": gzip.compress(lines(records)),
        "members.gz": b"".join(gzip.compress(lines(records[start : start + 500])) for start in range(0, 3000, 500)),
        "b.csv.gz": gzip.compress(lines(["id", *map(str, range(1, 3000))])),
        "b.parquet": parquet(records),
    }[key]
    bucket.put("a.json", [{"id": 0}])
    bucket.put(key, whole[: len(whole) // 2])
    for _ in range(2):
        alluvium.ingest(bucket, table, "--drain")
    alluvium.run("redrive", table, code=1)
    assert [(it["source"], "sound copy" in it["error"]) for it in letters(table)] == [(f"{bucket}/{key}", True)]
    bucket.put(key, whole)
    alluvium.run("redrive", table)
    alluvium.ingest(bucket, table, "--drain")
    assert (counted(table), letters(table)) == ((3000, 3000), [])


def test_another_object_in_a_damaged_ones_place_lands_whole(alluvium, bucket, table):
    for body in [gzip.compress(lines(numbered(0, 2))) + b"\x1f\x8b\x08", lines(numbered(2, 6))]:
        bucket.put("a", body)
        alluvium.ingest(bucket, table, "--drain")
    assert ids(table) == list(range(6))


def test_a_redrive_takes_the_option_that_an_object_lacked(alluvium, bucket, table):
    bucket.put("a.csv", b"id,name\n0,Ann\n")
    bucket.put("b.csv", "id,name\n1,Zoë\n".encode("cp1252"))
    alluvium.ingest(bucket, table, "--drain")
    assert ["--encoding" in letter["error"] for letter in letters(table)] == [True]
    alluvium.run("redrive", table, "--encoding", "windows-1252")
    assert ([row["name"] for row in rows(table)], letters(table)) == (["Ann", "Zoë"], [])


@pytest.mark.parametrize("path", ["t", "{route}"])
def test_the_tables_own_files_are_never_input(alluvium, bucket, queue, remote, path):
    table, options = f"{bucket}/{path}", ["--route", "kind"] * (path != "t")
    bucket.put("raw/a.json", [*numbered(0, 3, kind="t"), "junk"])
    bucket.put("raw/part-0.zstd.parquet", parquet(numbered(3, 4, kind="t")))
    alluvium.ingest(f"{bucket}/raw", table, "--drain", *options)
    bucket.put("t/part-00000-of-another-engine.snappy.parquet", parquet(numbered(0, 4, kind="t")))
    assert alluvium.ingest(bucket, table, "--drain", *options)["commits"] == 0
    stored = bucket.client.list_objects_v2(Bucket=bucket.name)["Contents"]
    queue.send([notification(bucket.name, {"key": it["Key"]}) for it in stored])
    assert alluvium.ingest(queue, table, *ANNOUNCED, *options)["commits"] == 0
    assert (ids(Remote(f"{bucket}/t", remote.options)), queue.size()) == ([0, 1, 2, 3], 0)


def test_a_prefix_inside_the_table_is_refused(alluvium, bucket):
    bucket.put("t/raw/a.json", numbered(0, 1))
    assert "inside" in alluvium.run("ingest", f"{bucket}/t/raw", f"{bucket}/t", "--drain", code=1).stderr


@pytest.mark.parametrize("key", ["large.json", "large.csv", "large.json.gz", "large.parquet"])
def test_a_large_object_is_read_in_ranges_and_resumed_after_a_kill(alluvium, s3, bucket, remote, key):
    chance = random.Random(0)
    records = [{"id": number, "text": "x" + chance.randbytes(500).hex()} for number in range(10_000)]
    if key.endswith(".parquet"):
        body = parquet(records, row_group_size=1500)
    else:
        body = lines(["id,text", *(f"{it['id']},{it['text']}" for it in records)] if "csv" in key else records)
    bucket.put(key, gzip.compress(body, 1) if key.endswith(".gz") else body)
    worker = alluvium.start("ingest", bucket, remote, "--drain", "--flush-messages", 2500)
    s3.fault = lambda it: (worker.kill(), 500)[1] if it.is_commit and it.path.endswith("2.json") else None
    worker.wait()
    s3.fault = lambda request: None
    assert 0 < count(remote) < 10_000
    assert len({request.headers["range"] for request in bucket.gets(s3)}) > 1
    alluvium.ingest(bucket, remote, "--drain")
    assert (counted(remote), letters(remote)) == ((10_000, 10_000), [])


@pytest.mark.parametrize("path", ["t", "{route}"])
def test_nothing_is_lost_or_doubled_through_kills_and_repeats(alluvium, s3, bucket, queue, remote, path):
    chance, tables = random.Random(1), [remote / "t", remote / "u"][: 1 + (path != "t")]
    records = [{"id": number, "kind": "tu"[number % 2]} for number in range(600)]
    sent = [bucket.put(f"{start}.json", [*records[start : start + 20], "junk"]) for start in range(0, 600, 20)]
    options = ["--objects", "--visibility-timeout", "2s", "--flush-messages", 33, *["--route", "kind"] * (path != "t")]
    for _ in range(4):
        queue.send(chance.sample(sent, 10))
        s3.take()
        workers = [alluvium.start("ingest", queue, remote / path, *options, *PROMPTLY) for _ in range(2)]
        writes = chance.randrange(3, 15)
        while_running(workers, lambda n=writes: sum(it.kind == "put" for it in s3.requests) > n or not queue.size())
        alluvium.stop_all()
    queue.send(sent)
    workers = [alluvium.start("ingest", queue, remote / path, *options, *PROMPTLY) for _ in range(2)]
    while_running(workers, lambda: queue.size() == 0)
    alluvium.stop_all()
    alluvium.ingest(bucket, remote / path, "--drain", *options[5:])
    assert sorted(number for table in tables for number in ids(table)) == list(range(600))
    assert sum(len(letters(place)) for place in [remote, *tables]) == 30


def test_lambda_lands_the_objects_of_its_trigger_once(function, bucket, queue, remote):
    sent = [bucket.put(f"{number}.csv", f"id\n{number}\n".encode()) for number in range(12)]
    queue.send([*sent[:4], sent[0], "junk"])
    event, variables = queue.trigger(6), {"DELTA_TABLE_URI": remote, "ALLUVIUM_OBJECTS": "true"}
    first, second = function(**variables), function(**variables, BUFFER_MORE_QUEUE_URL=queue.url)
    assert [first.invoke(event), first.invoke(event)] == [LANDED] * 2
    assert ids(remote) == list(range(4))
    queue.send(sent)
    assert second.invoke(event) == LANDED
    assert (ids(remote), len(letters(remote)), queue.sizes()) == (list(range(12)), 1, (0, 6))


@pytest.mark.parametrize("options", [[], ["--key", "id"], ["--metadata"], ["--drop", "secret"]])
def test_objects_with_no_rows_are_fetched_once(alluvium, s3, bucket, table, options):
    empty = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": pyarrow.array([], pyarrow.int64())}), empty)
    for key, body in {
        "a.csv": b"id\n",
        "b.parquet": empty.getvalue(),
        "c.json": b"\n",
        "d.gz": gzip.compress(b""),
    }.items():
        bucket.put(key, body)
    alluvium.ingest(bucket, table, "--drain", *options)
    bucket.put("e.parquet", parquet([{"id": 0, "secret": "x"}]))
    alluvium.ingest(bucket, table, "--drain", *options)
    s3.take()
    alluvium.ingest(bucket, table, "--drain", *options)
    assert (ids(table), letters(table), bucket.gets(s3)) == ([0], [], [])
    assert ("secret" in rows(table)[0]) != ("--drop" in options)


def write_files(folder, numbers):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / f"n{number}.json").write_bytes(lines([{"id": number}]))


def txn_names(table):
    """A wide number's two halves count as one."""
    return {txn["appId"].split("#")[0] for txn in actions(table, "txn")}


def test_many_files_go_in_the_ledger_and_are_not_read_again(alluvium, tmp_path, table):
    folder = tmp_path / "in"
    write_files(folder, range(1500))
    alluvium.ingest(folder, table)
    names = txn_names(table)
    write_files(folder, range(1500, 1700))
    alluvium.ingest(folder, table)
    assert txn_names(table) == names and len(names) < 500
    assert alluvium.ingest(folder, table)["commits"] == 0

    with (folder / "n1600.json").open("ab") as file:
        file.write(lines([{"id": 1700}]))
    (folder / "n1000.json").rename(folder / "renamed.json")
    (folder / "n1001.json").write_bytes(lines([{"id": 1701, "is_new": True}]))
    (folder / "n1002.json").touch()
    alluvium.ingest(folder, table)
    assert ids(table) == list(range(1702))


def test_a_vacuum_keeps_the_ledger_and_deletes_its_past(alluvium, tmp_path, table):
    for end in (1000, 1010, 1020):
        write_files(tmp_path / "in", range(end - 10 if end > 1000 else 0, end))
        alluvium.ingest("in", table)
    before = len(list(table.rglob("ledger-*")))
    alluvium.run("vacuum", table, "--retain", "0s", "--force")
    assert len(list(table.rglob("ledger-*"))) < before
    assert (alluvium.ingest("in", table)["commits"], count(table)) == (0, 1020)


def test_runs_that_race_over_many_files_land_each_once(alluvium, tmp_path, table):
    write_files(tmp_path / "in", range(400))
    racers = [alluvium.start("ingest", "in", table, "--flush-messages", size) for size in (50, 70, 90)]
    assert ([racer.wait() for racer in racers], ids(table)) == ([0, 0, 0], list(range(400)))


@pytest.mark.parametrize("accident", ["deleted", "cut short"])
@pytest.mark.parametrize("kind", ["files", "objects"])
def test_a_lost_ledger_stops_the_run(alluvium, bucket, tmp_path, table, kind, accident):
    write_files(tmp_path / "in", range(100))
    bucket.put("a.json", numbered(0, 100))
    source = bucket if kind == "objects" else "in"
    alluvium.ingest(source, table, "--drain")
    for path in list(table.rglob("ledger-*")):
        path.unlink() if accident == "deleted" else path.write_bytes(path.read_bytes()[:30])
    assert "ledger" in alluvium.run("ingest", source, table, "--drain", code=1).stderr
    assert ids(table) == list(range(100))
