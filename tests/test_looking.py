"""`show`'s filters, the status of many tables, and messages that must not mislead."""

import json
import signal

import pytest
from support.program import lines, numbered, wait_until
from support.readers import count, exists, ids


@pytest.mark.parametrize(
    ("where", "expected", "opened"),
    [
        ("id == `12`", [12], 1),
        ("id >= `19` && id < `21`", [19, 20], 2),
        ("`1` > id || name == 'n2'", [0, *range(20, 30)], 2),
        ("user.n > `28`", [29], 1),
        ("!(id > `0`)", [0], 3),
    ],
)
def test_show_filters_and_opens_only_the_files_that_may_match(alluvium, remote, s3, where, expected, opened):
    for file in range(3):
        alluvium.land(
            [{"id": id, "name": f"n{file}", "user": {"n": id}} for id in range(file * 10, file * 10 + 10)], remote
        )
    s3.take()
    assert alluvium.show(remote, "--where", where, "--columns", "id") == [{"id": id} for id in expected]
    assert len({request.path for request in s3.take() if request.path.endswith(".parquet")}) == opened


def test_show_reads_an_earlier_version_and_names_a_wrong_column(alluvium, table):
    for id in range(2):
        alluvium.land([{"id": id, "total": 1}], table)
    assert alluvium.show(table, "--version", 0, "--columns", "total,id") == [{"total": 1, "id": 0}]
    for option in (["--columns", "totl"], ["--where", "totl > `1`"]):
        assert 'did you mean "total"' in alluvium.run("show", table, *option, code=1).stderr


def test_show_fits_the_terminal_and_never_cuts_a_dead_letters_cause(alluvium, table):
    alluvium.land([{f"column_{n}": "x" * 50 for n in range(6)}, "y" * 300], table)
    shown = alluvium.run("show", table, env={"COLUMNS": "40"}).stdout.splitlines()
    assert max(map(len, shown)) == 40 and shown[5].startswith("column_5")
    [letter] = alluvium.show(table / "_dead_letters")
    assert letter["error"] in alluvium.run("show", table / "_dead_letters", env={"COLUMNS": "40"}).stdout


def test_status_gives_a_line_for_each_table_of_a_path_or_a_file(alluvium, tmp_path):
    source, path = tmp_path / "in.jsonl", tmp_path / "lake/{route}"
    source.write_bytes(lines([*numbered(0, 3, kind="a"), {"id": "x", "kind": "a"}, {"id": 1, "kind": "b"}, "junk"]))
    (tmp_path / "all.toml").write_text(
        f'[pipelines.mixed]\nsource = "{source}"\ntable = "{path}"\nroute = "kind"\nschema = "id long"\n'
    )
    alluvium.run("run", "all.toml")
    for argument in (path, "all.toml"):
        statuses = map(json.loads, alluvium.run("status", argument, "--json").stdout.splitlines())
        found = [(it["table"].rsplit("/")[-1], it["rows"], it["rescued_rows"], it["dead_letters"]) for it in statuses]
        assert found == [("a", 4, 1, 0), ("b", 1, 0, 0), ("_pipelines", 0, 0, 1)]
    words = alluvium.run("status", "all.toml").stdout.splitlines()
    assert words[2].split()[:2] == [str(tmp_path / "lake/a"), "4"] and "0 of 1 files" in words[-1]


def test_plan_takes_a_rate_for_a_day_and_tells_the_shares_apart(alluvium):
    def plan(rate):
        return json.loads(alluvium.run("plan", "--rate", rate, "--size", "1KiB", "--freshness", "1m", "--json").stdout)

    assert plan("8.64M/day") == plan("6k/min") == plan("100")
    way = plan("100")["ways"][0]
    [sends] = [line["usd"] for line in way["lines"] if line["item"] == "SQS sends"]
    assert way["alluvium_usd"] == pytest.approx(way["usd"] - sends)


@pytest.mark.parametrize("written", ["days(at)", "hours(at)", "date(at)"])
def test_the_advice_on_a_derived_partition_works(alluvium, table, written):
    advice = alluvium.run("ingest", "-", table, "--partition-by", written, code=2).stderr.split("as in ")[1].split()[0]
    assert alluvium.land([{"id": 1, "at": "2026-01-01T00:00:00Z"}], table, "--partition-by", advice)["rows"] == 1


def test_the_commonest_cause_is_not_hidden_and_an_empty_table_is_not_offered(alluvium, table):
    (alluvium.folder / "in").write_bytes(lines(["not json"] * 3 + [{"n": 1}] * 9))
    done = alluvium.run("ingest", "in", table, "--key", "id", "--schema", "id long", "--reconfigure", code=1)
    assert "that of 9 of the 12" in done.stderr and "See the rows" not in done.stdout


def test_a_hangup_commits_what_has_been_read(alluvium, table):
    options = ["--flush-messages", "2", "--flush-interval", "1h"]
    # Under nohup it would inherit an ignored signal.
    worker = alluvium.start(
        "ingest", "-", table, *options, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    )
    worker.stdin.write(lines(numbered(0, 3)))
    worker.stdin.flush()
    wait_until(lambda: exists(table) and count(table) == 2)
    worker.send_signal(signal.SIGHUP)
    assert worker.wait() == 0 and ids(table) == [0, 1, 2]


@pytest.mark.parametrize(
    ("where", "expected"), [("at > '2026-01-01T01:00:00+01:00'", [1]), ("name < 'b'", [0]), ("name >= 'b'", [1])]
)
def test_text_and_times_are_ordered(alluvium, tmp_path, where, expected):
    records = [{"id": id, "name": name, "at": f"2026-01-01T00:{id}0:00Z"} for id, name in enumerate("ab")]
    alluvium.land(records, tmp_path / "all")
    shown = alluvium.run("show", tmp_path / "all", "--where", where, "--json").stdout
    assert [json.loads(line)["id"] for line in shown.splitlines()] == expected
    alluvium.land(records, tmp_path / "some", "--where", where)
    assert ids(tmp_path / "some") == expected


def test_a_number_is_not_silently_compared_with_text(alluvium, table):
    report = alluvium.land([{"id": 0, "n": 7}, {"id": 1, "n": "7"}], table, "--where", "n > `5`")
    assert ids(table) == [0] and report["dead_letters"] == 1
    assert "backticks" in alluvium.run("show", table, "--where", "id == '0'", code=1).stderr
