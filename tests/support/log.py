"""Changes a local table's log as other engines, and accidents, do."""

import json
import shutil

import pyarrow
import pyarrow.parquet

from .program import lines
from .readers import actions, delta


def entry(table, version):
    return table / "_delta_log" / f"{version:020}.json"


def commit(table, *new):
    last = max(int(path.stem) for path in table.glob("_delta_log/*.json"))
    entry(table, last + 1).write_bytes(lines(new))


def visit_as_trino(table):
    """Commits, and writes a checkpoint that has each `txn`'s greatest version, as Trino's OPTIMIZE does."""
    commit(table, {"commitInfo": {"operation": "OPTIMIZE", "clusterId": "trino-434-0"}})
    greatest = {}
    for txn in actions(table, "txn"):
        greatest[txn["appId"]] = max(txn["version"], greatest.get(txn["appId"], txn["version"]))
    delta(table).create_checkpoint()
    path = max(table.glob("_delta_log/*.checkpoint.parquet"))
    checkpoint = pyarrow.parquet.read_table(path)
    txns = [txn and txn | {"version": greatest[txn["appId"]]} for txn in checkpoint["txn"].to_pylist()]
    index = checkpoint.schema.get_field_index("txn")
    field = checkpoint.schema.field(index)
    pyarrow.parquet.write_table(checkpoint.set_column(index, field, pyarrow.array(txns, field.type)), path)
    hint = table / "_delta_log/_last_checkpoint"
    hint.write_text(json.dumps({key: json.loads(hint.read_text())[key] for key in ("version", "size")}))


def vacuum_as_trino(table):
    """It spares only the log's folder, and the data files."""
    for folder in ("_dead_letters", "_alluvium"):
        shutil.rmtree(table / folder, ignore_errors=True)


def field(name, kind, nullable=True, **metadata):
    return {"name": name, "type": kind, "nullable": nullable, "metadata": metadata}


ONLY_ID = (field("id", "long"),)


def write_log(table, protocol, fields=ONLY_ID, configuration=None, partition_by=(), more=()):
    """Version 0 as the protocol spells it, for what delta-rs cannot create."""
    versions = dict(
        zip(["minReaderVersion", "minWriterVersion", "readerFeatures", "writerFeatures"], protocol, strict=False)
    )
    metadata = {
        "id": "00000000-0000-4000-8000-000000000000",
        "format": {"provider": "parquet", "options": {}},
        "schemaString": json.dumps({"type": "struct", "fields": list(fields)}),
        "partitionColumns": list(partition_by),
        "configuration": configuration or {},
        "createdTime": 0,
    }
    entry = [
        *more,
        {"protocol": {key: value for key, value in versions.items() if value is not None}},
        {"metaData": metadata},
    ]
    (table / "_delta_log").mkdir(parents=True)
    (table / "_delta_log" / f"{0:020}.json").write_text("".join(json.dumps(action) + "\n" for action in entry))
