"""Has the program write a checkpoint, which readers must then start from."""

import json

from .readers import actions


def start_from_a_checkpoint(table, land):
    """Has `land` make the commit that a checkpoint follows, and deletes the entries that it replaces."""
    log = table / "_delta_log"
    version = int(max(log.glob("*.json")).stem) + 1
    metadata = actions(table, "metaData")[-1]
    metadata["configuration"]["delta.checkpointInterval"] = str(version + 1)
    (log / f"{version:020}.json").write_text(json.dumps({"metaData": metadata}) + "\n")
    land()
    for path in log.glob("0*"):
        if int(path.name[:20]) < version:
            path.unlink()
    return log / f"{version + 1:020}.checkpoint.parquet"
