"""Runs the Lambda function under AWS's Runtime Interface Emulator."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from harness.servers import accepts, free_port

from .program import BUILT, wait_until
from .servers import require

LANDED = {"batchItemFailures": []}
SCHEDULED = {"source": "aws.events", "detail-type": "Scheduled Event"}


class Function:
    def __init__(self, program, **variables):
        self.port, self.timeout = free_port(), int(variables.get("AWS_LAMBDA_FUNCTION_TIMEOUT", 300))
        self.log = program.folder / f"function-{self.port}.log"
        # Without both addresses the emulator listens on every interface.
        command = [
            require("aws-lambda-rie", "Lambda", "AWS's Lambda Runtime Interface Emulator"),
            *("--runtime-interface-emulator-address", f"127.0.0.1:{self.port}"),
            *("--runtime-api-address", f"127.0.0.1:{free_port()}"),
            BUILT / "alluvium-lambda",
        ]
        env = program.environment({name: str(value) for name, value in variables.items()})
        with self.log.open("wb") as out:
            self.process = subprocess.Popen(command, env=env, cwd=program.folder, stdout=out, stderr=out)
        wait_until(lambda: accepts(self.port) or self.process.poll() is not None, "the Lambda emulator")
        assert self.process.poll() is None, self.log.read_text()

    def invoke(self, event):
        url = f"http://127.0.0.1:{self.port}/2015-03-31/functions/function/invocations"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            reply = direct.open(url, json.dumps(event).encode(), timeout=300).read()
        except urllib.error.HTTPError as error:
            reply = error.read()
        return json.loads(reply) if reply.startswith(b"{") else {"errorMessage": reply.decode()}

    def drain(self, has_begun):
        """Gives how many scheduled invocations leave nothing. The first is held up until its time is short."""
        with ThreadPoolExecutor() as pool:
            first = pool.submit(self.invoke, SCHEDULED)
            wait_until(has_begun)
            self.signal_runtime(signal.SIGSTOP)
            time.sleep(self.timeout * 2 / 3)
            self.signal_runtime(signal.SIGCONT)
            first.result()
        for invocations in range(1, 100):
            if "rest is left" not in self.log.read_text().rpartition("START")[2]:
                return invocations
            self.invoke(SCHEDULED)
        raise AssertionError(self.log.read_text())

    def signal_runtime(self, number):
        """Signals the function's own process, which the emulator started."""
        found = subprocess.run(["pgrep", "-P", str(self.process.pid)], capture_output=True, text=True)
        for pid in found.stdout.split():
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), number)

    def kill_runtime(self):
        self.signal_runtime(signal.SIGKILL)

    def stop(self):
        self.kill_runtime()
        self.process.kill()
        self.process.wait()
