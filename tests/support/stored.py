"""Searches every stored byte for a value, inside compressed files too."""

import pyarrow
import pyarrow.parquet


def contents(path):
    raw = path.read_bytes()
    if raw.startswith(b"PAR1"):
        file = pyarrow.parquet.ParquetFile(path)
        return raw + repr((file.read().to_pylist(), file.metadata.to_dict())).encode()
    if path.suffix == ".zst":
        return pyarrow.CompressedInputStream(pyarrow.BufferReader(raw), "zstd").read()
    return raw


def holders(folder, *values):
    """The files and folders whose names or contents have one of the values."""
    return [
        str(path.relative_to(folder))
        for path in folder.rglob("*")
        if any(
            value in str(path.relative_to(folder)) or (path.is_file() and value.encode() in contents(path))
            for value in values
        )
    ]
