"""A bucket on a MinIO server of its own, and reading its tables back with delta-rs."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars
from deltalake import DeltaTable
from measure import WORK

from harness import servers
from harness.servers import BUCKET, SEALED


@dataclass(frozen=True)
class Table:
    port: int
    name: str

    @property
    def uri(self) -> str:
        return f"s3://{BUCKET}/{self.name}"

    @property
    def environment(self) -> dict[str, str]:
        """Serves as storage options too."""
        return SEALED | {"AWS_ENDPOINT_URL": servers.url(self.port)}

    def open(self) -> DeltaTable:
        return DeltaTable(self.uri, storage_options=self.environment)

    def scan(self) -> polars.LazyFrame:
        return polars.scan_delta(self.uri, storage_options=self.environment)

    def commits(self) -> int:
        return self.open().version() + 1

    def check(self, column: str, expected: list[str]) -> None:
        """Ends the run unless the column holds just these values."""
        found = self.open().to_pyarrow_table(columns=[column])[column].to_pylist()
        if sorted(found) != sorted(expected):
            raise SystemExit(
                f"{self.uri} has {len(found)} rows, and should have {len(expected)}: "
                f"{len(set(expected) - set(found))} lost, {len(found) - len(set(found))} doubled"
            )


@contextlib.contextmanager
def minio() -> Iterator[int]:
    """Gives the port of a server that has one empty bucket."""
    if not shutil.which("minio"):
        raise SystemExit("this benchmark needs `minio`: install micromamba and run it again, or put MinIO on PATH")
    with tempfile.TemporaryDirectory(dir=WORK) as folder, servers.minio(Path(folder)) as port:
        yield port
