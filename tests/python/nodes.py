"""Runs programs on the `hosts`, as on two nodes that know each other's names."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import NoReturn

import pytest

NAMES = ("node09", "node10")
ADDRESSES = ("10.0.0.1", "10.0.0.2")

_ENTER = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'


def cannot_run(reason: str) -> NoReturn:
    """Skips a test of several hosts, or fails it if ISOGRAD_REQUIRE_HOSTS is 1."""
    __tracebackhide__ = True
    if os.environ.get("ISOGRAD_REQUIRE_HOSTS") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


class Nodes:
    """A context manager, which ends whatever still runs on the nodes."""

    def __init__(self, hosts: list[str], folder: Path):
        self.folder = folder
        self._hosts = hosts
        self._processes: list[subprocess.Popen] = []
        for node, name in enumerate(NAMES):
            # As on Debian, a node knows its own name as a loopback address.
            other = f"{ADDRESSES[1 - node]} {NAMES[1 - node]}"
            (folder / f"hosts-{name}").write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {name}\n{other}\n"
            )

    def __enter__(self):
        # A new link takes up to a second to come up, and MPI passes over one that has not.
        end = time.monotonic() + 10
        for host in self._hosts:
            while b"state UP" not in subprocess.check_output(
                ["ip", "-n", host, "link", "show", "wire"]
            ):
                assert time.monotonic() < end, "The link between the nodes did not come up."
                time.sleep(0.05)
        return self

    def __exit__(self, *_):
        for host in self._hosts:
            for pid in subprocess.check_output(["ip", "netns", "pids", host]).split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
        for process in self._processes:
            process.communicate()

    def prefix(self, node: int) -> list[str]:
        """What turns a command into one that runs on `node`."""
        name = NAMES[node]
        private = ["ip", "netns", "exec", self._hosts[node], "unshare", "--uts", "--mount"]
        return [*private, "sh", "-c", _ENTER, name, str(self.folder / f"hosts-{name}")]

    def start(self, node: int, command: list, **variables: str) -> subprocess.Popen:
        process = subprocess.Popen(
            [*self.prefix(node), *command],
            env={**os.environ, "ISOGRAD_TIMEOUT": "100", **variables},
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._processes.append(process)
        return process

    def run(self, node: int, command: list, **variables: str) -> str:
        return output_of(self.start(node, command, **variables))


def output_of(process: subprocess.Popen, status: int = 0) -> str:
    """Waits for the process, which must end with `status`."""
    output = process.communicate(timeout=200)[0]
    assert process.returncode == status, output
    return output
