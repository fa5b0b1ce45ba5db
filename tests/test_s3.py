"""Tables on a real S3 server: what commits cost, and what faults cannot do."""

import random
from collections import Counter

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from support.program import lines, numbered, wait_until
from support.readers import count, delta, ids, letters, rows

from harness.proxy import LOSE_REPLY

DOLLARS_A_MILLION = {"put": 5, "list": 5, "get": 0.4, "head": 0.4}


def keys(s3_client, remote):
    listing = s3_client.list_objects_v2(Bucket="lake", Prefix=remote.uri.removeprefix("s3://lake/"))
    return [item["Key"] for item in listing.get("Contents", [])]


def test_a_million_commits_cost_at_most_11_dollars_and_nothing_is_listed(alluvium, s3, s3_client, remote):
    report = alluvium.land(numbered(0, 260), remote, "--flush-messages", 1)
    kinds = [request.kind for request in s3.requests]
    assert "list" not in kinds[kinds.index("put") :]
    assert Counter(report["requests"]["s3"]) == Counter(kinds)
    assert report["commits"] == 260
    assert sum(DOLLARS_A_MILLION[kind] for kind in kinds) / 260 <= 11
    assert sum(key.endswith(".checkpoint.parquet") for key in keys(s3_client, remote)) == 2
    assert ids(remote) == list(range(260))
    assert alluvium.ingest("input-0.jsonl", remote)["commits"] == 0


@pytest.mark.parametrize("seed", range(3))
def test_kills_lost_replies_409s_and_503s_lose_and_double_nothing(alluvium, s3, remote, tmp_path, seed):
    rng = random.Random(seed)
    records = [{"id": n, "p": n % 2} | {f"new{n // 100}": n} if n % 25 else f"bad {n}" for n in range(1, 400)]
    (tmp_path / "in").write_bytes(lines(records))
    kills = []

    def fault(request):
        roll = rng.random()
        if roll < 0.04 and len(kills) < 25:
            kills.append(alluvium.started[-1].kill())
            return rng.choice([None, 503])
        if roll < 0.10:
            return LOSE_REPLY
        if roll < 0.16:
            return 503
        return 409 if request.is_commit and roll < 0.3 else None

    s3.fault = fault
    while code := alluvium.start(
        "ingest", "in", remote, "--partition-by", "p", "--flush-messages", rng.randint(3, 15)
    ).wait():
        assert code == -9, alluvium.started[-1].stderr.read()
    assert len(kills) >= 5
    assert ids(remote) == [n for n in range(1, 400) if n % 25]
    assert [letter["bytes"].decode() for letter in letters(remote)] == [f"bad {n}" for n in range(25, 400, 25)]


@pytest.mark.parametrize("fault", [LOSE_REPLY, 409, 500])
def test_a_pipe_commits_once_whatever_happens_to_the_reply(alluvium, s3, remote, fault):
    s3.once(lambda request: request.is_commit, lambda: fault)
    alluvium.ingest("-", remote, stdin=lines(numbered(0, 3)))
    assert ids(remote) == [0, 1, 2]
    assert delta(remote).version() == 0


def test_a_conflict_reuses_the_uploaded_file(alluvium, s3, remote):
    alluvium.land(numbered(0, 1), remote)
    s3.requests.clear()
    s3.once(
        lambda request: request.is_commit, lambda: write_deltalake(delta(remote), pa.table({"id": [1]}), mode="append")
    )
    alluvium.land(numbered(2, 3), remote)
    assert ids(remote) == [0, 1, 2]
    assert sum(request.path.endswith(".parquet") for request in s3.requests) == 1


def test_losing_the_race_to_create_the_table_means_planning_again(alluvium, s3, remote):
    theirs = pa.table({"id": [0], "n": ["zero"], "p": ["a"]})
    s3.once(
        lambda request: request.is_commit,
        lambda: write_deltalake(str(remote), theirs, partition_by="p", storage_options=remote.options),
    )
    alluvium.ingest("-", remote, stdin=lines([{"id": 1, "n": 1, "p": "b"}]))
    assert rows(remote) == [{"id": 0, "n": "zero", "p": "a"}, {"id": 1, "n": "1", "p": "b"}]


def test_writers_that_race_to_create_a_table_all_succeed(alluvium, remote, tmp_path):
    for writer in range(6):
        (tmp_path / f"{writer}").write_bytes(lines(numbered(writer * 10, writer * 10 + 10, **{f"w{writer % 3}": 1})))
    writers = [alluvium.start("ingest", writer, remote, "--flush-messages", 2) for writer in range(6)]
    assert [writer.wait() for writer in writers] == [0] * 6
    assert ids(remote) == list(range(60))


@pytest.mark.parametrize("commits_in_the_new_table", [0, 1, 5])
def test_a_table_made_anew_underneath_is_noticed(alluvium, s3, s3_client, remote, commits_in_the_new_table):
    def make_anew():
        for key in keys(s3_client, remote):
            s3_client.delete_object(Bucket="lake", Key=key)
        for _ in range(commits_in_the_new_table):
            write_deltalake(str(remote), pa.table({"id": [-1]}), mode="append", storage_options=remote.options)

    s3.once(lambda request: request.kind == "head" and request.path.endswith("02.json"), make_anew)
    alluvium.land(numbered(0, 6), remote, "--flush-messages", 1)
    assert ids(remote) == [-1] * commits_in_the_new_table + list(range(6))


def test_an_outage_is_waited_out(alluvium, s3, remote):
    process = alluvium.start("ingest", "-", remote, "--flush-messages", 1, bufsize=0)
    process.stdin.write(lines(numbered(0, 1)))
    wait_until(lambda: count(remote) == 1)
    s3.fault = lambda request: 503
    process.stdin.write(lines(numbered(1, 2)))
    assert b"503" in process.stderr.readline()
    s3.fault = lambda request: None
    process.communicate()
    assert (process.returncode, ids(remote)) == (0, [0, 1])


@pytest.mark.parametrize(
    ("bucket", "env", "words"),
    [
        ("missing", {}, "the bucket does not exist"),
        ("lake", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "refused the credentials"),
        ("lake", {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "no AWS credentials"),
        ("lake", {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:9"}, "check the endpoint"),
        ("lake", {"AWS_ALLOW_HTTP": None}, "AWS_ALLOW_HTTP"),
    ],
)
def test_a_store_that_cannot_be_used_gets_one_clear_message(alluvium, s3, bucket, env, words):
    [message] = alluvium.land(numbered(0, 1), f"s3://{bucket}/t", code=1, env=env)["log"].splitlines()
    assert words in message
    assert "put" not in [request.kind for request in s3.requests]


def test_credentials_come_from_a_profile(alluvium, remote, tmp_path):
    (tmp_path / "credentials").write_text("[lake]\naws_access_key_id=testing\naws_secret_access_key=testing123\n")
    env = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None, "AWS_PROFILE": "lake"}
    alluvium.land(numbered(0, 1), remote, env=env | {"AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials")})
    assert alluvium.show(remote) == [{"id": 0}]


def test_sse_kms_covers_every_object(alluvium, s3_client, remote):
    env = {"AWS_SERVER_SIDE_ENCRYPTION": "aws:kms", "AWS_SSE_KMS_KEY_ID": "test-key"}
    report = alluvium.land([*numbered(0, 3), "bad"], remote, "--flush-messages", 1, env=env)
    assert {
        s3_client.head_object(Bucket="lake", Key=key)["ServerSideEncryption"] for key in keys(s3_client, remote)
    } == {"aws:kms"}
    assert report["requests"]["s3"]["list"] == 2
    assert ids(remote) == [0, 1, 2]


def test_check_finds_missing_permissions_and_stores_that_ignore_conditions(alluvium, s3, s3_client, remote):
    alluvium.land(numbered(0, 1), remote, "--check")
    assert keys(s3_client, remote) == []
    s3.fault = lambda request: 403 if request.kind == "put" else None
    assert "s3:PutObject" in alluvium.land([], remote, "--check", code=1)["log"]
    s3.fault = lambda request: 200 if "if-none-match" in request.headers else None
    assert "ignores If-None-Match" in alluvium.land([], remote, "--check", code=1)["log"]
