"""Builds Debezium's events, as lines for `--envelope keyed`."""

import json

TOAST = "__debezium_unavailable_value"


def line(key, value, topic="pg.public.t"):
    return {"topic": topic, "key": key and json.dumps(key), "value": value and json.dumps(value)}


def change(op, row, lsn, /, table="t", key=None, **source):
    """`row` is the image before a delete, and after anything else."""
    source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": table, "lsn": lsn, **source}
    value = {"before": row if op == "d" else None, "after": None if op == "d" else row, "source": source, "op": op}
    return line(key or (row and {"id": row["id"]}), value, f"pg.public.{table}")


def mysql(op, row, file, pos, index=0, **source):
    return change(op, row, None, connector="mysql", file=f"bin.{file:06}", pos=pos, row=index, **source)


def with_before(event, row):
    return {**event, "value": json.dumps(json.loads(event["value"]) | {"before": row})}


def typed(event, **fields):
    """The event with a schema block. Each field is given as its Connect schema."""
    row = {"type": "struct", "fields": [{"field": name, **schema} for name, schema in fields.items()]}
    block = {"type": "struct", "fields": [{**row, "field": "after"}, {"type": "string", "field": "op"}]}
    return {**event, "value": json.dumps({"schema": block, "payload": json.loads(event["value"])})}


def document(op, id, **parts):
    """A MongoDB event. `after`, `patch`, `filter` and `updated` are documents."""
    value = {name: part and json.dumps(part) for name, part in {"after": None, **parts}.items()}
    if "updated" in value:
        value["updateDescription"] = {"updatedFields": value.pop("updated")}
    source = {"connector": "mongodb", "db": "shop", "collection": "t", "ts_ms": 1, "ord": 1}
    return line(id and {"id": json.dumps(id)}, {**value, "source": source, "op": op}, "mongo.shop.t")
