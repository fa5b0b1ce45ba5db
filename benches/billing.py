"""Tallies the requests to a local S3 server, and what they would cost on AWS."""

from collections import Counter

from harness.proxy import Proxy, Request

# List prices in us-east-1.
DOLLARS_A_MILLION = {"PUT": 5.0, "POST": 5.0, "LIST": 5.0, "GET": 0.4, "HEAD": 0.4, "DELETE": 0.0}


def counter(port: int) -> Proxy:
    return Proxy(port, keeps_bodies=False)


def tally(requests: list[Request]) -> Counter[str]:
    return Counter(request.kind.upper() for request in requests)


def dollars_a_million(tally: Counter[str], commits: int) -> float:
    return sum(DOLLARS_A_MILLION[kind] * count for kind, count in tally.items()) / commits


def describe(tally: Counter[str], per: int = 1) -> str:
    return ", ".join(f"{tally[kind] / per:.4g} {kind}" for kind in DOLLARS_A_MILLION if tally[kind]) or "no requests"
