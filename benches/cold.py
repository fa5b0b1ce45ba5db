"""A Lambda instance's cold start on a table with a long log, and the size of the zip that it loads."""

import statistics
import zipfile

import billing
import lambda_runtime
import s3
from measure import MIB, ROOT
from trigger import Trigger

ROUNDS = 5
# Just short of a checkpoint, where a new instance has the most log entries to read.
COMMITS = 10_090
MESSAGES = 10
ZIP = ROOT / "target" / "lambda" / "bootstrap.zip"


def start() -> None:
    print(f"\nCold start on a table with {COMMITS:,} commits; the median of {ROUNDS} rounds", flush=True)
    trigger = Trigger()
    with s3.minio() as port:
        table = s3.Table(port, "cold")
        with lambda_runtime.instance(table.uri, port) as function:
            peaks = [function.invoke(trigger.event(MESSAGES)).peak_mib for _ in range(COMMITS)]

        inits, firsts = [], []
        for _ in range(ROUNDS):
            with lambda_runtime.instance(table.uri, port) as function:
                inits.append(function.init_seconds)
                firsts.append(function.invoke(trigger.event(MESSAGES)))

        # The proxy is slow, so requests are counted in a round that is not timed.
        with billing.counter(port) as counter, lambda_runtime.instance(table.uri, counter.server_port) as function:
            init_tally = billing.tally(counter.take())
            function.invoke(trigger.event(MESSAGES))
            first_tally = billing.tally(counter.take())
        table.check("event_id", trigger.event_ids)

    first = sorted(firsts)[ROUNDS // 2]
    print(f"  start-up          {statistics.median(inits) * 1000:4.0f} ms  {billing.describe(init_tally)}")
    print(
        f"  first invocation  {first.seconds * 1000:4.0f} ms  {billing.describe(first_tally)}"
        f"  {first.peak_mib:.0f} MiB peak"
    )
    print(f"  the instance that wrote them: {peaks[999]:.0f} MiB peak after 1,000, {peaks[-1]:.0f} MiB after all")


def zip_size() -> None:
    print(f"\n{ZIP.relative_to(ROOT)}")
    if not ZIP.exists():
        print("  not built; run scripts/package-lambda")
        return
    with zipfile.ZipFile(ZIP) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    print(f"  {ZIP.stat().st_size / MIB:.1f} MiB, {unpacked / MIB:.1f} MiB unpacked")
