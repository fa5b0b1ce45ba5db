"""The programs that Alluvium is measured against: `peers.py NAME INPUT TABLE`.

Each imports only what it needs, since its start-up is timed.
"""

import json
import sys
from typing import Any


def pyarrow_deltalake(source: str, table: str) -> None:
    from importlib import import_module

    from deltalake import write_deltalake

    readers = {"jsonl": ("json", "read_json"), "csv": ("csv", "read_csv"), "parquet": ("parquet", "read_table")}
    module, read = readers[source.rpartition(".")[2]]
    write_deltalake(table, getattr(import_module(f"pyarrow.{module}"), read)(source))


def polars(source: str, table: str) -> None:
    import polars

    if source.endswith(".csv"):
        rows = polars.scan_csv(source, try_parse_dates=True)
    else:
        rows = polars.scan_parquet(source) if source.endswith(".parquet") else polars.scan_ndjson(source)
    rows.sink_delta(table)


def duckdb(source: str, table: str) -> None:
    from importlib.resources import files
    from pathlib import Path

    import duckdb
    from deltalake import write_deltalake

    scanner = next(Path(str(files("duckdb_extension_postgres_scanner"))).rglob("*.duckdb_extension"))
    connection = duckdb.connect(config={"threads": 2, "preserve_insertion_order": False})
    connection.execute(f"load '{scanner}'; attach '{source}' as db (type postgres, read_only)")
    write_deltalake(table, connection.execute("select * from db.public.orders").to_arrow_reader())


def pymongo(source: str, table: str) -> None:
    """The same columns as Alluvium's, `_document` among them."""
    from collections.abc import Iterator
    from itertools import chain, islice

    import pyarrow
    from bson import json_util
    from deltalake import write_deltalake
    from pymongo import MongoClient

    documents: Iterator[dict[str, Any]] = MongoClient(source).shop.users.find()
    rows = ({**it, "_id": str(it["_id"]), "_document": json.dumps(it, default=json_util.default)} for it in documents)
    batches = map(pyarrow.RecordBatch.from_pylist, iter(lambda: list(islice(rows, 50_000)), []))
    first = next(batches)
    write_deltalake(table, pyarrow.RecordBatchReader.from_batches(first.schema, chain([first], batches)))


def change_stream(source: str, span: str) -> None:
    """Counts the events in each reply, and decodes none."""
    from bson import Timestamp
    from pymongo import MongoClient

    seconds, counter, left = map(int, span.split(","))
    stage = {"$changeStream": {"startAtOperationTime": Timestamp(seconds, counter), "showExpandedEvents": True}}
    client: MongoClient[dict[str, object]] = MongoClient(source)
    replies: Any = client.shop.users.aggregate_raw_batches([stage])
    for reply in replies:
        if (left := left - reply.count(b"\x02operationType\x00")) <= 0:
            return


PEERS = {"pyarrow + deltalake": pyarrow_deltalake, "Polars": polars}
DATABASE_PEERS = {"DuckDB": duckdb, "PyMongo": pymongo, "change stream": change_stream}

if __name__ == "__main__":
    (PEERS | DATABASE_PEERS)[sys.argv[1]](*sys.argv[2:])
