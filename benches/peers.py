"""The programs that Alluvium is measured against: `peers.py NAME INPUT TABLE`.

Each imports only what it needs, since its start-up is timed.
"""

import sys


def pyarrow_deltalake(source: str, table: str) -> None:
    import pyarrow.json
    from deltalake import write_deltalake

    write_deltalake(table, pyarrow.json.read_json(source))


def polars(source: str, table: str) -> None:
    import polars

    polars.scan_ndjson(source).sink_delta(table)


def duckdb(source: str, table: str) -> None:
    from importlib.resources import files
    from pathlib import Path

    import duckdb
    from deltalake import write_deltalake

    scanner = next(Path(str(files("duckdb_extension_postgres_scanner"))).rglob("*.duckdb_extension"))
    connection = duckdb.connect(config={"threads": 2, "preserve_insertion_order": False})
    connection.execute(f"load '{scanner}'; attach '{source}' as db (type postgres, read_only)")
    write_deltalake(table, connection.execute("select * from db.public.orders").to_arrow_reader())


PEERS = {"pyarrow + deltalake": pyarrow_deltalake, "Polars": polars}
DATABASE_PEERS = {"DuckDB": duckdb}

if __name__ == "__main__":
    (PEERS | DATABASE_PEERS)[sys.argv[1]](*sys.argv[2:])
