"""The shared fixtures, and a quicker start for the test process."""

import gc
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from nodes import Nodes, cannot_run


def pytest_configure():
    os.environ["HF_HUB_OFFLINE"] = "1"
    # Importing torch makes so many objects that searching them for cycles takes seconds.
    gc.disable()


def pytest_collection_finish():
    # Later searches pass over what is frozen, also those in the ranks and at exit.
    gc.freeze()
    gc.enable()


def pytest_addoption(parser):
    def seeds(text):
        first, _, end = text.partition(":")
        return range(int(first), int(end or int(first) + 1))

    parser.addoption(
        "--seeds",
        type=seeds,
        metavar="FIRST[:END]",
        help="run test_combinations.py on one seed, or on those from FIRST to END - 1",
    )
    parser.addoption(
        "--catalogues",
        metavar="N|all",
        help="run test_catalogues.py on N entries, or all, of every class in torch's catalogues",
    )


@pytest.fixture
def hosts():
    """Two network namespaces, 10.0.0.1 and 10.0.0.2, joined to each other and to nothing else."""
    names = [f"isograd-{os.getpid()}-{host}" for host in (1, 2)]
    steps = [f"ip netns add {name}" for name in names]
    steps.append(f"ip -n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for host, name in enumerate(names, 1):
        steps.append(f"ip -n {name} address add 10.0.0.{host}/24 dev wire")
        steps += [f"ip -n {name} link set {device} up" for device in ("wire", "lo")]
    try:
        if subprocess.run(
            " && ".join(steps), shell=True, capture_output=True, check=False
        ).returncode:
            cannot_run("This needs iproute2 and the right to make network namespaces.")
        yield names
    finally:
        for name in names:
            subprocess.run(f"ip netns delete {name}", shell=True, capture_output=True, check=False)


@pytest.fixture
def nodes(hosts):
    """The `hosts`, with names of their own and a folder."""
    # pytest's folders are too long for the path of a socket.
    with tempfile.TemporaryDirectory() as folder, Nodes(hosts, Path(folder)) as both:
        yield both
