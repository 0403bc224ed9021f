"""Times the recovery from a kill: recovery.py ROUNDS UNUSED tiny, as run.py starts it.

It runs in a network namespace of its own, because torchft listens on all addresses.
"""

import contextlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

_RANKS = 2
#: A round takes several seconds, most of it to start Python.
_MOST_ROUNDS = 5
_PROGRAM = [sys.executable, str(Path(__file__).with_name("recovering.py"))]
#: The lighthouse's heartbeat time-outs, in milliseconds.
_HEARTBEAT_TIMEOUTS = (100, 30)


def _seconds(commands: Sequence[Sequence[str]], **variables: str) -> float:
    """Starts one process for each command, and reads the figure that one of them prints."""
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen(
                [*command, folder],
                env={**os.environ, "RANK": str(rank), "WORLD_SIZE": str(_RANKS), **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for rank, command in enumerate(commands)
        ]
        try:
            output = "".join(each.communicate(timeout=120)[0] for each in processes)
        finally:
            for each in processes:
                each.kill()
    found = re.search(r"seconds (\S+)", output)
    if found is None:
        sys.exit(output)
    return float(found[1])


@contextlib.contextmanager
def _lighthouse(timeout: int) -> Iterator[str]:
    # It logs every quorum to stderr.
    stderr = os.dup(2)
    with Path(os.devnull).open("w") as null:
        os.dup2(null.fileno(), 2)
    server = importlib.import_module("torchft.coordination").LighthouseServer(
        "127.0.0.1:29510",
        min_replicas=_RANKS - 1,
        join_timeout_ms=timeout,
        quorum_tick_ms=5,
        heartbeat_timeout_ms=timeout,
    )
    try:
        yield "http://127.0.0.1:29510"
    finally:
        server.shutdown()
        os.dup2(stderr, 2)
        os.close(stderr)


def _with_torchft(timeout: int) -> float:
    with _lighthouse(timeout) as address:
        commands = [[*_PROGRAM, "torchft"]] * _RANKS
        return _seconds(commands, TORCHFT_LIGHTHOUSE=address, HEARTBEAT_MS=str(timeout // 5))


def _with_torchrun() -> float:
    agent = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={_RANKS}"]
    options = ["--max-restarts=1", "--monitor-interval=0.01", "--master-addr=127.0.0.1"]
    return _seconds([[*agent, *options, "--no-python", *_PROGRAM, "torchrun"]])


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    times: dict[tuple[str, str], list[float]] = {}
    for _ in range(min(int(sys.argv[1]), _MOST_ROUNDS)):
        own = _seconds(
            [[*_PROGRAM, "isograd"]] * _RANKS, MASTER_ADDR="127.0.0.1", MASTER_PORT="29400"
        )
        turns = {("isograd", "default"): own, ("torchrun", "default"): _with_torchrun()}
        for timeout in _HEARTBEAT_TIMEOUTS:
            turns["torchft", f"heartbeat time-out {timeout} ms"] = _with_torchft(timeout)
        for key, seconds in (turns | {("limit", "default"): 0.5}).items():
            times.setdefault(key, []).append(seconds)
    print(json.dumps({"setup": {"torchft": importlib.metadata.version("torchft")}}))
    for (name, settings), all_seconds in times.items():
        record = {"case": "tiny", "contender": name, "settings": settings, "seconds": all_seconds}
        print(json.dumps(record))


if __name__ == "__main__":
    main()
