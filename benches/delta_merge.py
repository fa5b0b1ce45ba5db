"""Applies Debezium's updates with delta-rs MERGE: `merge.py EVENTS TABLE EVENTS_A_COMMIT`."""

import sys

import pyarrow.json
from deltalake import DeltaTable


def merge(events: str, path: str, size: int) -> None:
    table = DeltaTable(path)
    row = pyarrow.struct(pyarrow.schema(table.schema().to_arrow()))
    only_rows = pyarrow.json.ParseOptions(pyarrow.schema({"after": row}), unexpected_field_behavior="ignore")
    rows = pyarrow.Table.from_struct_array(pyarrow.json.read_json(events, parse_options=only_rows)["after"])
    for start in range(0, len(rows), size):
        merger = table.merge(rows.slice(start, size), "old.id = new.id", source_alias="new", target_alias="old")
        merger.when_matched_update_all().when_not_matched_insert_all().execute()


if __name__ == "__main__":
    merge(sys.argv[1], sys.argv[2], int(sys.argv[3]))
