"""`alluvium run FILE.toml`."""

import textwrap

import pytest
from support.changes import change
from support.kafka import Cluster, Topic
from support.program import ROOT, lines, numbered
from support.readers import commits, count, delta, exists, ids, rows
from support.watch import get, metrics, stop, while_running

from harness.servers import free_port

GOOD = '[pipelines.good]\nsource = "in.jsonl"\ntable = "good"\n'
OTHER = '[pipelines.other]\nsource = "in.jsonl"\ntable = "other"\n'
MANY = OTHER.replace('"other"', '"{table}"') + 'cdc = "debezium"\n'


@pytest.fixture
def write(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(lines(numbered(0, 6, secret="s")))

    def write(text):
        (tmp_path / "pipelines.toml").write_text(textwrap.dedent(text))
        return "pipelines.toml"

    return write


def test_defaults_hold_unless_a_pipeline_says_otherwise(alluvium, write, tmp_path):
    defaults = 'memory = "512MiB"\n[defaults]\nflush-messages = 2\ndrop = ["secret"]\n'
    own = 'flush-messages = 3\nmetadata = true\ntransform = ["pair: [id, id]", "copy: id"]\n'
    file = write(defaults + GOOD + OTHER + own)
    for _ in range(2):
        alluvium.run("run", file)
    assert [[len(commit) for commit in commits(tmp_path / name)] for name in ("good", "other")] == [[2] * 3, [3] * 2]
    assert rows(tmp_path / "good") == numbered(0, 6)
    assert set(rows(tmp_path / "other")[0]) == {"id", "pair", "copy", "_source"}
    assert alluvium.ingest("in.jsonl", "good", "--name", "good", "--drop", "secret")["messages"] == 0


def test_tables_are_chosen_by_pattern_and_have_settings_of_their_own(alluvium, write, tmp_path):
    row = {"id": 1, "card": "4111", "region": "eu"}
    events = [change("c", row, 1, table=name) for name in ("orders", "users", "audit_log")]
    (tmp_path / "changes.jsonl").write_bytes(lines([*events, change("c", row, 2, table="staff", db="hr")]))
    text = """
        [pipelines.shop]
        source = "changes.jsonl"
        table = "lake/{db}/{table}"
        cdc = "debezium"
        envelope = "keyed"
        include = ["shop.*"]
        exclude = ["*.audit_*"]

        [pipelines.shop.tables."shop.orders"]
        partition-by = "region"
        drop = ["card"]
    """
    alluvium.run("run", write(text))
    shop = tmp_path / "lake" / "shop"
    assert {path.name for path in shop.iterdir()} == {"orders", "users"} and not (tmp_path / "lake" / "hr").exists()
    assert ["card" in rows(shop / name)[0] for name in ("orders", "users")] == [False, True]
    assert [delta(shop / name).metadata().partition_columns for name in ("orders", "users")] == [["region"], []]


def test_a_variable_is_filled_in_as_text(alluvium, write, tmp_path):
    file = write("# ${UNSET}\n" + GOOD.replace('"good"', '"${LAKE}/t"') + "transform = [\"v: '${VALUE}'\"]\n")
    alluvium.run("run", file, env={"LAKE": "lake", "VALUE": 'a"b ${LAKE}'})
    assert {row["v"] for row in rows(tmp_path / "lake" / "t")} == {'a"b ${LAKE}'}


MISTAKES = {
    "an option": (OTHER + 'flush-intervl = "1s"', 7, "flush-interval"),
    "an underscore": (OTHER + 'flush_size = "1MiB"', 7, "flush-size"),
    "a default": ('[defaults]\nformatt = "json"', 5, "format"),
    "a section": ('[default]\nformat = "json"', 4, "defaults"),
    "a value": (OTHER + 'cdc = "debezum"', 7, "debezium"),
    "a duration": (OTHER + 'flush-interval = "soon"', 7, "soon"),
    "an expression": (OTHER + 'where = "a =="', 7, "where"),
    "a table's option": (MANY + '[pipelines.other.tables."a.b"]\npartition-bye = "x"', 9, "partition-by"),
    "no table": ('[pipelines.other]\nsource = "in.jsonl"', 4, "table"),
    "a variable": (OTHER + 'lookup = "${MONGO_URL}"', 7, "MONGO_URL"),
    "the syntax": (OTHER + "format = json", 7, ""),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_shown_with_its_line_and_nothing_starts(alluvium, write, tmp_path, mistake):
    text, line, hint = MISTAKES[mistake]
    for mode in ([], ["--check"]):
        said = alluvium.run("run", write(GOOD + text), *mode, code=2).stderr
        assert f"pipelines.toml:{line}" in said and hint in said.replace("formatt", "")
    assert not (tmp_path / "good").exists()


def test_an_options_variable_that_the_file_does_not_use_is_warned_of(alluvium, write):
    env = {"ALLUVIUM_DROP": "secret"}
    assert "ALLUVIUM_DROP is set" in alluvium.run("run", write(GOOD), "--check", env=env).stderr
    assert not alluvium.run("run", write(GOOD + 'drop = "${ALLUVIUM_DROP}"'), "--check", env=env).stderr


def test_check_only_reads_the_file(alluvium, write, tmp_path):
    file = write(GOOD + OTHER.replace("in.jsonl", f"kafka://127.0.0.1:{free_port()}/events"))
    alluvium.run("run", file, "--check")
    assert not (tmp_path / "good").exists()


def test_the_example_is_valid(alluvium):
    env = {"KAFKA_BROKERS": "127.0.0.1:9", "KAFKA_PASSWORD": "hunter2", "MONGO_URL": "mongodb://me:hunter2@127.0.0.1:9"}
    done = alluvium.run("run", ROOT / "examples" / "mirror.toml", "--check", env=env | {"LAKE": "lake"})
    assert "hunter2" not in done.stdout + done.stderr


def test_a_pipeline_that_would_end_is_given_up_and_the_rest_land(alluvium, write, tmp_path):
    said = alluvium.run("run", write(OTHER.replace("in.jsonl", "absent.jsonl") + GOOD), code=1).stderr
    assert ids(tmp_path / "good") == list(range(6))
    assert "other" in said and said.count("absent.jsonl") >= 3


def test_a_failing_pipeline_is_retried_while_the_rest_go_on(alluvium, write, tmp_path):
    port, obstacle = free_port(), tmp_path / "blocked"
    obstacle.write_text("a file where a folder should be")
    with Cluster() as cluster:
        topic = Topic(cluster)
        text = f"""
            metrics = "127.0.0.1:{port}"

            [defaults]
            flush-interval = "100ms"
            X = {{ "session.timeout.ms" = "3000", "heartbeat.interval.ms" = "300" }}

            [pipelines.sound]
            source = "{topic}"
            table = "sound"
            group = "sound"

            [pipelines.failing]
            source = "{topic}"
            table = "blocked/table"
            group = "failing"
        """
        worker = alluvium.start("run", write(text))
        for start in (0, 5):
            topic.put(numbered(start, start + 5))
            while_running([worker], lambda start=start: count(tmp_path / "sound") > start)
        while_running([worker], lambda: get(port, "/healthz")[0] == 503)
        complaint = get(port, "/healthz")[1]
        assert "failing" in complaint and "sound" not in complaint
        assert metrics(port, "sound") and metrics(port, "failing")
        obstacle.unlink()
        while_running([worker], lambda: exists(obstacle / "table") and get(port, "/healthz")[0] == 200)
        while_running([worker], lambda: count(obstacle / "table") >= 10)
        assert "failing" in stop(worker)
    assert ids(tmp_path / "sound") == ids(obstacle / "table") == list(range(10))


def test_a_refused_x_option_is_a_mistake_and_its_value_is_not_shown(alluvium, write):
    source = OTHER.replace("in.jsonl", "kafka://127.0.0.1:9/events")
    file = write(source + 'X = { "sasl.pasword" = "${SECRET}" }')
    said = alluvium.run("run", file, "--check", code=2, env={"SECRET": "hunter2"}).stderr
    assert "pipelines.toml:4" in said and "sasl.pasword" in said and "hunter2" not in said


def test_a_pipe_is_read_by_one_pipeline_and_is_not_tried_again(alluvium, write):
    piped = GOOD.replace("in.jsonl", "-") + 'on-bad-record = "fail"\n'
    assert "stopped before" in alluvium.run("run", write(piped), stdin=lines([{"id": 1}, "junk"]), code=1).stderr
    assert "only one pipeline" in alluvium.run("run", write(piped + OTHER.replace("in.jsonl", "-")), code=2).stderr
