"""A one-node Trino on 127.0.0.1 with only its Delta Lake connector, and a client for it."""

import contextlib
import json
import urllib.request
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from support import servers
from support.program import ROOT, wait_until

from harness.servers import KEYS, free_port

HOME = ROOT / ".tools/trino/opt/trino-server"


class QueryFailed(Exception):
    pass


class Trino:
    def __init__(self, port: int) -> None:
        self.url = f"http://127.0.0.1:{port}"

    def request(self, url: str, body: bytes | None = None) -> Any:
        headers = {"X-Trino-User": "alluvium", "X-Trino-Catalog": "delta", "X-Trino-Schema": "lake"}
        # Otherwise every time is cut to milliseconds.
        headers["X-Trino-Client-Capabilities"] = "PARAMETRIC_DATETIME"
        with urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=120) as reply:
            return json.load(reply)

    def query(self, sql: str) -> list[list[Any]]:
        page, rows = self.request(f"{self.url}/v1/statement", sql.encode()), []
        while "error" not in page:
            rows += page.get("data", [])
            if "nextUri" not in page:
                return rows
            page = self.request(page["nextUri"])
        cause = page["error"]["failureInfo"].get("cause", {}).get("message", "")
        raise QueryFailed(f"{sql}: {page['error']['message']} {cause}")

    def is_ready(self) -> bool:
        try:
            return not self.request(f"{self.url}/v1/info")["starting"]
        except OSError:
            return False

    def register(self, table: object) -> str:
        """Gives the name by which queries know a table on S3."""
        name = f"t{uuid.uuid4().hex}"
        self.query(f"call system.register_table('lake', '{name}', '{table}')")
        return name


def write_properties(path: Path, properties: Mapping[str, object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))


@contextlib.contextmanager
def serving(folder: Path, s3_url: str) -> Iterator[Trino]:
    port = free_port()
    (folder / "plugin").mkdir()
    (folder / "plugin/delta-lake").symlink_to(HOME / "plugin/delta-lake")
    node = {
        "node.environment": "test",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "http-server.http.port": port,
        "discovery.uri": f"http://127.0.0.1:{port}",
        "plugin.dir": folder / "plugin",
        "web-ui.enabled": "false",
    }
    catalog = {
        "connector.name": "delta_lake",
        "hive.metastore": "file",
        "hive.metastore.catalog.dir": f"file://{folder}/metastore",
        "delta.register-table-procedure.enabled": "true",
        "delta.enable-non-concurrent-writes": "true",
        "delta.vacuum.min-retention": "0s",
        "fs.native-s3.enabled": "true",
        "s3.endpoint": s3_url,
        "s3.path-style-access": "true",
        "s3.region": KEYS["AWS_REGION"],
        "s3.aws-access-key": KEYS["AWS_ACCESS_KEY_ID"],
        "s3.aws-secret-key": KEYS["AWS_SECRET_ACCESS_KEY"],
    }
    write_properties(folder / "etc/config.properties", node)
    write_properties(folder / "etc/catalog/delta.properties", catalog)
    # The launcher would leave the server in a process that we did not start, and could not stop.
    command = [
        servers.require("java", "engines", "Java 17"),
        *("-Xmx2g", "-XX:+UseG1GC", "-XX:TieredStopAtLevel=1", "-Duser.timezone=UTC", "-Dfile.encoding=UTF-8"),
        *(f"-Dconfig={folder}/etc/config.properties", "-cp", f"{HOME}/lib/*", "io.trino.server.TrinoServer"),
    ]
    with servers.serving(command, port, folder, {}) as process:
        trino = Trino(port)
        wait_until(lambda: trino.is_ready() or process.poll() is not None, "Trino")
        assert process.poll() is None, (folder / f"server-{port}.log").read_text()
        trino.query("create schema lake")
        yield trino
