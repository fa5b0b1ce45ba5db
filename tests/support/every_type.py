"""Records with a column of every type, at the ends of its range, and the rows that they must become."""

import math
import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

FIRST, LAST = "0001-01-01T00:00:00", "9999-12-31T23:59:59.999999"


def spelled(convert, *texts):
    return [(text, convert(text)) for text in texts]


def same(*values):
    return [(value, value) for value in values]


REALS = [*spelled(float, "NaN", "Infinity", "-Infinity"), *same(-0.0, 1.5)]
# By name: the type, and pairs of a value in JSON and that value as it is read back.
COLUMNS = {
    "flag": ("boolean", same(True, False)),
    "int8": ("byte", same(-128, 127, 0)),
    "int16": ("short", same(-32768, 32767, 0)),
    "int32": ("integer", same(-(2**31), 2**31 - 1, 0, -1, 7)),
    "int64": ("long", same(-(2**63), 2**63 - 1, 0, -1, 7)),
    "real32": ("float", REALS),
    "real64": ("double", REALS),
    "cents": ("decimal(9,2)", spelled(Decimal, "-9999999.99", "9999999.99", "0.01")),
    "money": ("decimal(18,4)", spelled(Decimal, "-99999999999999.9999", "10.5000")),
    "huge": ("decimal(38,6)", spelled(Decimal, f"-{'9' * 32}.999999", f"{'9' * 32}.999999", "0.000001")),
    "words": ("string", same("", "é😀", "z" * 200)),
    "octets": ("binary", [("", b""), ("/wA=", b"\xff\x00")]),
    # PostgreSQL's infinite dates and times are stored as the first two of each.
    "day": ("date", spelled(date.fromisoformat, FIRST[:10], LAST[:10], "1582-10-10", "1969-12-31", "2024-02-29")),
    "instant": (
        "timestamp",
        spelled(datetime.fromisoformat, f"{FIRST}Z", f"{LAST}Z", "1899-12-31T23:59:59.000001Z", "2024-01-01T10:30:00Z"),
    ),
    "wall": ("timestamp_ntz", spelled(datetime.fromisoformat, FIRST, LAST, "1500-03-01T12:00:00")),
    "point": (
        "struct<x:double,deep:struct<y:float,at:timestamp>>",
        [
            ({"x": "NaN", "deep": {"y": 1.5}}, {"x": math.nan, "deep": {"y": 1.5, "at": None}}),
            (
                {"x": 2.5, "deep": {"y": "NaN", "at": f"{FIRST}Z"}},
                {"x": 2.5, "deep": {"y": math.nan, "at": datetime.min.replace(tzinfo=UTC)}},
            ),
        ],
    ),
    "series": ("array<double>", [([1.5, "NaN", None], [1.5, math.nan, None]), ([], [])]),
    "items": (
        "array<struct<sku:string,price:decimal(12,2)>>",
        [([{"sku": "a", "price": "1.10"}, None], [{"sku": "a", "price": Decimal("1.10")}, None])],
    ),
    "scores": ("map<string,double>", [({"a": 0.5, "b": "NaN"}, {"a": 0.5, "b": math.nan}), ({}, {})]),
}
SCHEMA = ", ".join(["id long", "part string", *(f"{name} {kind}" for name, (kind, _) in COLUMNS.items())])
# Enough rows for every value, and for one in which each column is null.
ROWS = 1 + max(len(pairs) for _, pairs in COLUMNS.values())


def pairs_in(number):
    """Row `number`'s pairs. Past a column's last value it is null."""
    place = number % ROWS
    found = {name: pairs[place] if place < len(pairs) else (None, None) for name, (_, pairs) in COLUMNS.items()}
    return {"id": (number, number), "part": (f"p{number % 2}",) * 2, **found}


def records(numbers):
    return [{name: given for name, (given, _) in pairs_in(number).items()} for number in numbers]


def expected(numbers):
    return [{name: value for name, (_, value) in pairs_in(number).items()} for number in numbers]


def scattered(count=250):
    """A schema, records and rows of the types that Parquet keeps as integers, too varied for a dictionary."""
    chance = random.Random(1)

    def spread(low, high):
        return [low, high, *chance.sample(range(low + 1, high), count - 2)]

    def signed(bits):
        # A range cannot be longer than 2**63.
        return [chance.getrandbits(bits) - 2 ** (bits - 1) for _ in range(count)]

    last_micro = (datetime.max - datetime.min) // timedelta(microseconds=1)
    times = [datetime.min + timedelta(microseconds=micros) for micros in spread(0, last_micro)]
    columns = {
        "id": range(count),
        "int8": spread(-128, 127),
        "int16": spread(-32768, 32767),
        "int32": signed(32),
        "int64": signed(64),
        "cents": [Decimal(digits).scaleb(-2) for digits in spread(1 - 10**9, 10**9 - 1)],
        "money": [Decimal(digits).scaleb(-4) for digits in spread(1 - 10**18, 10**18 - 1)],
        "day": [time.date() for time in times],
        "instant": [time.replace(microsecond=0, tzinfo=UTC) for time in times],
        "wall": times,
    }
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    schema = ", ".join(["id long", *(f"{name} {COLUMNS[name][0]}" for name in list(columns)[1:])])
    return schema, [{name: str(value) for name, value in row.items()} for row in rows], rows


def comparable(value):
    """Floats as text, so that NaN equals itself and the two zeros differ."""
    if isinstance(value, dict):
        return {name: comparable(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [comparable(inner) for inner in value]
    return repr(value) if isinstance(value, float) else value
