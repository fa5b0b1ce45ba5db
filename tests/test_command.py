"""The command line: the first run, reports, checks, `show`, and wrong usage."""

import json
import os
import pty
import re
import shlex
import shutil
import subprocess

import pytest
from support.program import BUILT, ROOT, lines, numbered
from support.readers import delta, ids, letters, rows, types


def test_the_readme_job_lands_the_example_and_says_how_to_look_at_it(alluvium):
    example = ROOT / "examples/orders.jsonl"
    out = alluvium.run("ingest", example, "lake/orders").stdout
    assert "Landed 12 rows in lake/orders: 1 commit, 0 dead letters, 0 requests" in out
    assert "alluvium show lake/orders" in out
    table = alluvium.folder / "lake/orders"
    assert ids(table) == list(range(1001, 1013))
    assert types(table)["placed_at"] == "timestamp"
    protocol = delta(table).protocol()
    assert (protocol.min_reader_version, protocol.min_writer_version) == (1, 2)
    assert alluvium.show(table) == [json.loads(line) for line in example.read_text().splitlines()]
    assert "Nothing new" in alluvium.run("ingest", example, "lake/orders").stdout


def test_the_report_has_the_counts(alluvium, table):
    report = alluvium.land([{"id": 1}, "junk", {"id": "x"}], table, "--schema", "id long")
    expected = {"messages": 3, "rows": 2, "commits": 1, "duplicates": 0, "dead_letters": 1, "rescued": 1}
    assert {key: report[key] for key in expected} == expected
    assert report["seconds"] > 0
    assert set(report["requests"]) == {"s3", "sqs", "kinesis"}
    assert report["requests"]["s3"]["put"] == 0


def test_options_are_variables_too(alluvium, table):
    report = alluvium.land(numbered(0, 5), table, env={"ALLUVIUM_FLUSH_MESSAGES": "2", "ALLUVIUM_METADATA": "1"})
    assert report["commits"] == 3
    assert [row["_source"]["position"] for row in rows(table)] == ["1", "2", "3", "4", "5"]


def test_check_writes_no_data(alluvium, table):
    report = alluvium.land(numbered(0, 3), table, "--check")
    assert report["rows"] == 0
    assert [path for path in table.rglob("*") if path.is_file()] == []
    assert "missing.jsonl" in alluvium.run("ingest", "missing.jsonl", table, "--check", code=1).stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--schema", "id lung"], '"lung" is not a type'),
        (["--partition-by", "day=week(ts)"], "use date, year"),
        (["--flush-interval", "60"], "with its unit"),
        (["--flush-messages", "0"], "--flush-messages"),
        (["--from", "2962-01-01"], "has not come yet"),
        (["--memory", "1MiB"], "the least is"),
        (["--format", "raw", "--drop", "a"], "cannot be used with"),
    ],
)
def test_wrong_usage_exits_2(alluvium, table, options, words):
    assert words in alluvium.run("ingest", "-", table, *options, code=2).stderr


def test_dynamodb_locking_is_refused(alluvium, table):
    done = alluvium.run("ingest", "-", table, code=1, env={"AWS_S3_LOCKING_PROVIDER": "dynamodb"})
    assert "To move over safely" in done.stderr


def test_show_limits_rows_and_keeps_control_characters_off_the_terminal(alluvium, table):
    alluvium.land(numbered(0, 30, text="a\x1b[31m\nb"), table)
    out = alluvium.run("show", table).stdout
    assert "The first 20 rows" in out
    assert "\x1b" not in out
    assert [row["id"] for row in alluvium.show(table, "--limit", 3)] == [0, 1, 2]
    assert "no Delta table" in alluvium.run("show", "nowhere", code=1).stderr


def test_json_logs_are_one_object_a_line(alluvium, table):
    log = alluvium.land([{"id": 1}, "junk"], table, "--log-format", "json")["log"]
    [event] = map(json.loads, log.splitlines())
    assert event["level"] == "WARN"
    assert "junk" in event["message"]


def test_a_terminal_gets_a_progress_bar(alluvium, table):
    ours, theirs = pty.openpty()
    process = alluvium.start("ingest", "-", table, stderr=theirs, stdout=subprocess.DEVNULL, env={"TERM": "xterm"})
    os.close(theirs)
    process.stdin.write(lines(numbered(0, 3)))
    shown = b""
    while b"rows committed" not in shown:
        shown += os.read(ours, 1000)
    process.stdin.close()
    assert process.wait() == 0


def test_bash_completes_commands_and_options(alluvium):
    ask = 'COMP_WORDS=(alluvium "$@"); COMP_CWORD=$#; _alluvium alluvium "${!#}" "${COMP_WORDS[$#-1]}"; echo $COMPREPLY'
    command = ["bash", "-c", alluvium.run("completions", "bash").stdout + ask, "bash"]
    for typed, completed in [(["redr"], "redrive"), (["ingest", "--flush-i"], "--flush-interval")]:
        assert subprocess.check_output([*command, *typed], text=True).strip() == completed


@pytest.mark.parametrize(
    "command", ["ingest", "run", "show", "redrive", "rewrite", "status", "optimize", "vacuum", "plan"]
)
def test_each_example_in_the_help_is_a_command_that_is_understood(alluvium, command):
    examples = re.findall(r"alluvium (.+)", alluvium.run(command, "--help").stdout.partition("\nExample")[2])
    assert examples
    for example in examples:
        # The extra word is refused only once all before it have been read, and then nothing runs.
        said = alluvium.run(*shlex.split(example), "--no-more", code=2).stderr
        assert "unexpected argument '--no-more'" in said, example


def run_page(alluvium, page, is_local):
    """Runs a page's shell blocks as they are written."""
    shutil.copytree(ROOT / "examples", alluvium.folder / "examples")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    script = "".join(filter(is_local, blocks))
    env = alluvium.environment({"PATH": f"{BUILT}:{os.environ['PATH']}"})
    subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=alluvium.folder, env=env, check=True)


def test_getting_started_works_as_it_is_written(alluvium):
    run_page(alluvium, "docs/getting-started.md", lambda block: "lake/" in block and "://" not in block)
    assert len(ids(alluvium.folder / "lake/daily")) == 12 > len(ids(alluvium.folder / "lake/latest_orders")) > 0


def test_the_recovery_from_bad_messages_works_as_it_is_written(alluvium):
    run_page(alluvium, "docs/operating/dead-letters.md", bool)
    table = alluvium.folder / "lake/sales"
    assert ([row["total"] for row in rows(table)], letters(table)) == ([9.5, 3.0, 4.5], [])
