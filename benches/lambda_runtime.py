"""Runs `alluvium-lambda` behind a Lambda Runtime API of our own, which sets each deadline."""

import contextlib
import queue
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from measure import RELEASE, WORK, Run, cpu_seconds, peak_mib

from harness import servers
from harness.http_thread import Handler, Server

MEMORY_MB = 1024
TIMEOUT_SECONDS = 20
INIT_SECONDS = 10


class Api(Server):
    def __init__(self) -> None:
        super().__init__(Endpoints)
        self.is_polled = threading.Event()
        self.events: queue.Queue[bytes | None] = queue.Queue()
        self.answers: queue.Queue[tuple[str, bytes]] = queue.Queue()


class Endpoints(Handler):
    server: Api

    def do_GET(self) -> None:
        self.server.is_polled.set()
        event = self.server.events.get()
        if event is None:
            self.close_connection = True
            return
        headers = {
            "lambda-runtime-aws-request-id": str(uuid.uuid4()),
            "lambda-runtime-deadline-ms": str(int((time.time() + TIMEOUT_SECONDS) * 1000)),
            "lambda-runtime-invoked-function-arn": "arn:aws:lambda:us-east-1:000000000000:function:bench",
        }
        self.reply(200, headers.items(), event)

    def do_POST(self) -> None:
        body = self.read_body()
        self.reply(202, [], b"")
        self.server.answers.put((self.path.rsplit("/", 1)[1], body))


@dataclass(frozen=True)
class Instance:
    api: Api
    pid: int
    log: Path
    init_seconds: float
    """From the start of the process to its first request for an event."""

    def invoke(self, event: bytes) -> Run:
        """Ends the run unless the function answers with success before its deadline."""
        started, cpu_before = time.perf_counter(), cpu_seconds(self.pid)
        self.api.events.put(event)
        try:
            outcome, body = self.api.answers.get(timeout=TIMEOUT_SECONDS)
        except queue.Empty:
            raise SystemExit(f"the function ran past its deadline:\n{self.log.read_text()[-2000:]}") from None
        seconds = time.perf_counter() - started
        if outcome != "response":
            raise SystemExit(f"the function failed: {body.decode()}")
        return Run(seconds, cpu_seconds(self.pid) - cpu_before, peak_mib(self.pid))


@contextlib.contextmanager
def instance(table_uri: str, s3_port: int, variables: Mapping[str, str] | None = None) -> Iterator[Instance]:
    with Api() as api, tempfile.TemporaryDirectory(dir=WORK) as folder:
        environment = {
            "AWS_LAMBDA_RUNTIME_API": f"127.0.0.1:{api.server_port}",
            "AWS_LAMBDA_FUNCTION_NAME": "bench",
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": str(MEMORY_MB),
            "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
            "AWS_ENDPOINT_URL": servers.url(s3_port),
            "DELTA_TABLE_URI": table_uri,
            **(variables or {}),
        }
        log, started = Path(folder) / "function.log", time.perf_counter()
        try:
            with servers.running([RELEASE / "alluvium-lambda"], environment, log) as process:
                if not api.is_polled.wait(INIT_SECONDS):
                    raise SystemExit(f"the function did not start:\n{log.read_text()}")
                yield Instance(api, process.pid, log, time.perf_counter() - started)
        finally:
            api.events.put(None)
