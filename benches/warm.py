"""What the commits of warm Lambda instances cost in S3 requests."""

import contextlib
import itertools
import statistics
from collections import Counter

import billing
import lambda_runtime
import s3
from measure import target
from trigger import Trigger

INVOCATIONS = 300
# Messages a commit, and the most dollars a million commits. The ids of over 1,000 go into a file.
NOTES = [(100, 11), (2000, 16)]


def take_turns(table: s3.Table, instances: int, messages: int) -> tuple[Counter[str], float]:
    """The requests of all invocations but each instance's first, and their median time."""
    trigger = Trigger()
    with billing.counter(table.port) as counter, contextlib.ExitStack() as stack:
        functions = []
        for _ in range(instances):
            functions.append(stack.enter_context(lambda_runtime.instance(table.uri, counter.server_port)))
            functions[-1].invoke(trigger.event(messages))
        counter.take()
        turns = itertools.islice(itertools.cycle(functions), INVOCATIONS)
        seconds = [function.invoke(trigger.event(messages)).seconds for function in turns]
        tally = billing.tally(counter.take())
    table.check("event_id", trigger.event_ids)
    if table.commits() != instances + INVOCATIONS:
        raise SystemExit(f"{instances + INVOCATIONS} invocations made {table.commits()} commits")
    return tally, statistics.median(seconds)


def cost() -> None:
    print(f"\nS3 requests a commit, over {INVOCATIONS} warm invocations")
    with s3.minio() as port:
        for instances, (messages, most) in itertools.product([1, 2], NOTES):
            tally, seconds = take_turns(s3.Table(port, f"warm-{instances}-{messages}"), instances, messages)
            dollars = billing.dollars_a_million(tally, INVOCATIONS)
            print(
                f"  {'one instance' if instances == 1 else 'two in turn':12}  {messages:5,} messages"
                f"  ${dollars:.2f} a million commits  {seconds * 1000:3.0f} ms  {billing.describe(tally, INVOCATIONS)}"
            )
            if instances == 1:
                target(f"${dollars:.2f} (at most ${most}), and no LIST", dollars <= most and not tally["LIST"])
