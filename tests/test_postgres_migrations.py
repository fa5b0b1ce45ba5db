"""A migration needs no option, whether the mirror is running, stopped or far behind."""

import pytest
from support.database import LARGE
from support.readers import rows, types

TABLE = [
    "create type mood as enum ('sad', 'glad')",
    "create table t (id int primary key, a text, b text, n int, terms text, mood mood default 'sad')",
    f"insert into t select n, 'a' || n, 'b' || n, n, {LARGE} from generate_series(1, 6) n",
]
# With whether the table is copied again when no change is on its way.
MIGRATIONS = {
    "added": ("alter table t add c int", False),
    "added with a default": ("alter table t add c numeric(6, 2) default 1.5, add d text[] default '{x,y}'", False),
    "a default that changes later": (
        "alter table t add c text default 'old'; alter table t alter c set default 'new'",
        False,
    ),
    "a volatile default": ("alter table t add c float8 default random()", True),
    "a default and a rewrite": ("alter table t add c int default 5; cluster t using t_pkey", True),
    "renamed": ("alter table t rename a to c", False),
    "a renamed key": ("alter table t rename id to key", False),
    "swapped": ("alter table t rename a to x; alter table t rename b to a; alter table t rename x to b", False),
    "a name used again": ("alter table t rename a to c; alter table t add a int default 3", False),
    "dropped": ("alter table t drop a", False),
    "dropped and added again": ("alter table t drop mood; alter table t add mood mood", False),
    "replaced by a backfill": (
        "alter table t add c text; update t set c = a || '!'; alter table t drop a; alter table t rename c to a",
        False,
    ),
    "widened": ("alter table t alter n type bigint using n * 10000000000", True),
    "a widened key": ("alter table t alter id type bigint", True),
    "made text": ("alter table t alter n type text using 'n' || n", True),
    "the same type with other values": ("alter table t alter n type int using n + 100", True),
    "another key": ("alter table t drop constraint t_pkey, add primary key (b)", True),
    "a new column as the key": ("alter table t drop constraint t_pkey, add key serial primary key", True),
    "no key": ("alter table t replica identity full, drop constraint t_pkey", True),
    "a renamed value": ("alter type mood rename value 'sad' to 'blue'", True),
    "an added value": ("alter type mood add value 'mad' before 'sad'", False),
    "packed": ("cluster t using t_pkey", False),
    "made again": (
        "drop table t; create table t (id int primary key, b text, z int); insert into t values (2, 'x', 1)",
        True,
    ),
    "swapped for a copy": (
        "create table u (like t including all); insert into u select * from t limit 3;"
        "drop table t; alter table u rename to t",
        True,
    ),
}
CHANGE = "update t set b = b || '+' where ctid = (select min(ctid) from t)"


@pytest.mark.parametrize("name", MIGRATIONS)
def test_a_stopped_mirror_follows(db, name):
    statements, is_copied = MIGRATIONS[name]
    db(*TABLE)
    db.drain()
    db(statements)
    assert is_copied == ("copied again" in db.drain()["log"])
    db.assert_mirrored("t")
    db(CHANGE)
    assert db.drain()["rows"] == 1
    db.assert_mirrored("t")


@pytest.mark.parametrize("name", MIGRATIONS)
def test_changes_from_before_and_after_are_matched_to_their_columns(db, name):
    db(*TABLE)
    db.drain()
    db("update t set a = 'before' where id < 4", "insert into t values (7, 'a7', 'b7')", MIGRATIONS[name][0], CHANGE)
    log = db.drain("--flush-messages", "2")["log"]
    db.assert_mirrored("t")
    assert ("copied again" in log) == (MIGRATIONS[name][1] or name == "dropped and added again")


def test_a_running_mirror_follows_one_after_another(db):
    db(*TABLE)
    worker = db.follow()
    for name in ["added with a default", "swapped", "widened", "dropped", "made again"]:
        db.wait_until_mirrored(worker, "t")
        db(f"{CHANGE}; {MIGRATIONS[name][0]}; {CHANGE}")
    db.wait_until_mirrored(worker, "t")


def test_a_table_with_no_key_is_copied_again_when_its_rows_hash_otherwise(db):
    db(
        "create table t (a int, b text)",
        "alter table t replica identity full",
        "insert into t values (1, 'x'), (1, 'x')",
    )
    db.drain()
    for change in ["add c int", "add d int default 4", "rename b to e", "drop a", "add id serial primary key"]:
        db(
            "insert into t default values",
            f"alter table t {change}",
            "delete from t where ctid = (select min(ctid) from t)",
        )
        assert ("copied again" in db.drain()["log"]) == (change != "add c int")
        db.assert_mirrored("t")


def test_partitions_and_rescued_values_follow_a_rename(db):
    db("create table t (id int primary key, region text, at date, n numeric(4, 1))")
    db("insert into t values (1, 'eu', '2026-01-01', 'NaN')")
    options = ["--partition-by", "region, year=year(at)"]
    db.drain(*options)
    db("alter table t rename region to area", "alter table t rename at to day", "alter table t rename n to m")
    db("alter table t add k numeric(4, 1) default 'NaN'", "insert into t values (2, 'us', '2027-01-01', 1, 2)")
    db.drain(*options)
    found = [(row["area"], row["year"], row["_rescued_data"]) for row in rows(db.table("t"))]
    assert found == [("eu", 2026, '{"m":"NaN","k":"NaN"}'), ("us", 2027, None)]
    assert not {"region", "at", "n"} & set(types(db.table("t")))


def test_a_dropped_table_keeps_its_rows_and_says_so(db, alluvium):
    db(*TABLE, "create table other (id int primary key)")
    db.drain()
    db("alter table t rename to u")
    assert "public.t is left out: it has been dropped or renamed" in db.drain()["log"]
    db.assert_mirrored("u")
    assert len(rows(db.table("t"))) == 6 and "public.t is left out" in alluvium.run("status", db.table("t")).stdout
