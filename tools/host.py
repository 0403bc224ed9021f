"""The folders, processes and limits of the machine that `./dev` runs on."""

import contextlib
import fcntl
import math
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

Command = Sequence[str | Path]

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(
    os.environ.get("ISOGRAD_CACHE")
    or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "isograd"
).resolve()

# What a compiler needs for a file that includes LibTorch.
_BYTES_PER_JOB = 2.5 * 2**30


class DevError(Exception):
    """A failure that is shown as one message, without a traceback."""


def say(message: str) -> None:
    print(f"dev: {message}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Says how long the block took, and adds that to any file that ISOGRAD_PHASE_TIMES names."""

    def clocks() -> tuple[float, float]:
        return time.monotonic(), sum(os.times()[:4])

    start = clocks()
    try:
        yield
    finally:
        seconds, cpu = (round(now - then) for now, then in zip(clocks(), start, strict=True))
        say(f"{name} took {seconds} s, and {cpu} s of CPU time")
        if table := os.environ.get("ISOGRAD_PHASE_TIMES"):
            with Path(table).open("a") as file:
                file.write(f"{name}\t{seconds}\t{cpu}\n")


def run(command: Command, env: Mapping[str, str] | None = None) -> None:
    """Runs a set-up step. It leaves stdin and stdout to the program that the user asked for."""
    status = subprocess.call(command, env=env, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    if status != 0:
        raise DevError(f"`{shlex.join(map(str, command))}` failed with status {status}.")


def output_of(command: Command, stdin: str = "") -> str | None:
    """What `command` prints, or None if it is missing or fails."""
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other `./dev` processes out of `folder`, which need not exist."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another ./dev to finish with {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def parallel_jobs() -> int:
    """How many compilers fit the cores and the memory, within a container's limits too."""
    if (chosen := os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "")).isdigit():
        return max(1, int(chosen))
    limits = [
        len(os.sched_getaffinity(0)),
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _BYTES_PER_JOB,
    ]
    # Either file may be absent, or hold "max".
    with contextlib.suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()) / _BYTES_PER_JOB)
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        limits.append(math.ceil(quota / period))
    return max(1, int(min(limits)))
