"""Runs the named benchmarks, or all of them. Exits 1 if a target is missed."""

import sys

import append
import backfill
import backlog
import cold
import database
import documents
import endurance
import formats
import measure
import mirror
import retype
import shapes
import shards
import topic
import upkeep_cost
import upkeep_flat
import upsert
import upsert_s3
import warm

BENCHMARKS = {
    "append": append.speed,
    "avro": formats.avro,
    "csv": backfill.csv,
    "parquet": backfill.parquet,
    "objects": backfill.objects,
    "landed-files": backfill.landed_files,
    "memory": append.memory,
    "shapes": shapes.memory,
    "upsert": upsert.speed,
    "upsert-scale": upsert.scale,
    "upsert-downstream": upsert.downstream,
    "upsert-s3": upsert_s3.cost,
    "snapshot": mirror.snapshot,
    "hot-keys": mirror.hot_keys,
    "many-tables": mirror.many_tables,
    "postgres": database.speed,
    "postgres-debezium": database.through_debezium,
    "mongodb": documents.speed,
    "retype": retype.speed,
    "backlog": backlog.speed,
    "warm": warm.cost,
    "cold": cold.start,
    "zip": cold.zip_size,
    "kinesis": shards.backlogged,
    "kinesis-idle": shards.idle,
    "kafka": topic.speed,
    "upkeep-cost": upkeep_cost.hour,
    "upkeep-flat": upkeep_flat.fortnight,
    "soak": endurance.soak,
    "outage": endurance.outage,
}


def main() -> None:
    names = sys.argv[1:] or list(BENCHMARKS)
    if not set(names) <= set(BENCHMARKS):
        raise SystemExit(f"usage: scripts/bench [{' | '.join(BENCHMARKS)}]...")
    measure.WORK.mkdir(parents=True, exist_ok=True)
    measure.use_two_cores()
    for name in names:
        BENCHMARKS[name]()
    sys.exit(1 if measure.missed else 0)


if __name__ == "__main__":
    main()
