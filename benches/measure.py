"""Times whole processes, and checks figures against their targets."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".tools" / "bench"
RELEASE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")) / "release"
ALLUVIUM = RELEASE / "alluvium"
BASELINE = os.environ.get("ALLUVIUM_BASELINE")
"""Another build to append with, side by side."""
MIB = 2**20

missed: list[str] = []


@dataclass(frozen=True, order=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_mib: float


def use_two_cores() -> None:
    """Holds this process, and all that it starts, to two cores."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def status_mib(pid: int, field: str) -> float:
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) / 1024
    except (OSError, IndexError):
        return 0


def peak_mib(pid: int) -> float:
    """The most that a running process has held. Unlike wait4's figure, it owes nothing to its parent."""
    return status_mib(pid, "VmHWM")


def resident_mib(pid: int) -> float:
    return status_mib(pid, "VmRSS")


def cpu_seconds(pid: int) -> float:
    """What a running process has used so far, on all its threads."""
    try:
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    except OSError:
        return 0
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def run(command: Sequence[str | Path], environment: Mapping[str, str] | None = None, code: int = 0) -> Run:
    os.sync()
    started, peak = time.perf_counter(), 0.0
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        peak = max(peak, peak_mib(process.pid))
        time.sleep(0.005)
    seconds = time.perf_counter() - started
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != code:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Run(seconds, usage.ru_utime + usage.ru_stime, peak)


def compare(title: str, ways: Mapping[str, Callable[[], Run]], rounds: int = 5) -> dict[str, float]:
    """Runs them in turn, prints each one's median round, and gives its seconds."""
    print(f"\n{title}; the median of {rounds} rounds", flush=True)
    turns = [[way() for way in ways.values()] for _ in range(rounds)]
    seconds = {}
    for name, runs in zip(ways, map(sorted, zip(*turns, strict=True)), strict=True):
        median = runs[rounds // 2]
        seconds[name] = median.seconds
        print(
            f"  {name:20} {median.seconds:5.2f} s ({runs[0].seconds:.2f} to {runs[-1].seconds:.2f})"
            f"  {median.cpu_seconds:5.2f} s CPU  {max(run.peak_mib for run in runs):5.0f} MiB peak"
        )
    return seconds


def target(claim: str, is_met: bool) -> None:
    print(f"  {'met   ' if is_met else 'MISSED'}  {claim}", flush=True)
    if not is_met:
        missed.append(claim)


def parquet_mib(table: Path) -> float:
    return sum(path.stat().st_size for path in table.rglob("*.parquet") if "_delta_log" not in path.parts) / MIB
