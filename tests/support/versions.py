"""Reads tables with one release of delta-rs and Polars. Two releases cannot share a process, so each has its own."""

import operator
import os
import pickle
import re
import subprocess
import sys

import deltalake
import polars

from . import readers
from .program import ROOT

OPERATORS = {"=": operator.eq, "<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}


class Refused(Exception):
    pass


class Release:
    """The packages of scripts/NAME.txt in place of the newest, which are those of `requirements`."""

    def __init__(self, name):
        folders = [ROOT / "tests"] if name == "requirements" else [ROOT / ".tools" / name, ROOT / "tests"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        pins = dict(re.findall(r"^(deltalake|polars)==(.+)", (ROOT / f"scripts/{name}.txt").read_text(), re.MULTILINE))
        assert pins.items() <= self.call(installed).items(), f"run scripts/test, which installs {pins}"

    def call(self, function, *args):
        pickle.dump((function.__name__, args), self.process.stdin)
        self.process.stdin.flush()
        result, error = pickle.load(self.process.stdout)
        if error:
            raise Refused(error)
        return result

    def close(self):
        self.process.kill()
        self.process.communicate()


def installed():
    return {"deltalake": deltalake.__version__, "polars": polars.__version__}


def in_order(found):
    return sorted(found, key=lambda row: row["id"])


def with_datafusion(table, where=None):
    """`where` is a column's path, an operator, and a value with its SQL type. With it, only ids are read."""
    sql = "select id from t where {} {} cast('{}' as {})".format(*where) if where else "select * from t"
    return in_order(readers.query(table, sql).to_pylist(maps_as_pydicts="strict"))


def with_pyarrow(table):
    return in_order(readers.delta(table).to_pyarrow_table().to_pylist(maps_as_pydicts="strict"))


def with_polars(table, where=None):
    frame = readers.scan(table)
    if where:
        path, sign, value, _ = where
        name, *fields = path.split(".")
        column = polars.col(name)
        for field in fields:
            column = column.struct.field(field)
        return in_order(frame.filter(OPERATORS[sign](column, value)).select("id").collect().to_dicts())
    # Not through Arrow: Polars 1.30 exports a malformed struct if it is nested in a null one, whoever wrote the file.
    found = frame.collect().to_dicts()
    for name in (name for name, kind in readers.types(table).items() if kind == "map"):
        for row in found:
            # Polars 1.30 has no maps.
            if isinstance(row[name], list):
                row[name] = {entry["key"]: entry["value"] for entry in row[name]}
    return in_order(found)


def serve():
    while sys.stdin.buffer.peek():
        name, args = pickle.load(sys.stdin.buffer)
        try:
            reply = globals()[name](*args), None
        except BaseException as error:  # A panic in Rust is no Exception.
            reply = None, f"{name}{args}: {error!r}"
        pickle.dump(reply, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve()
