"""torchrun on two nodes."""

import sys
from pathlib import Path

import pytest
import torch

from doctor import DOCTOR, assert_healthy
from nodes import NAMES, output_of

FIRST, SECOND = NAMES


def torchrun(nodes, rendezvous, arguments):
    """Runs two ranks on the first node and one on the second, and returns all that they print."""
    agents = []
    for node in range(2):
        options = {
            "static": [f"--node-rank={node}", f"--master-addr={FIRST}", "--master-port=29500"],
            "c10d": ["--rdzv-backend=c10d", f"--rdzv-endpoint={FIRST}:29500", "--rdzv-id=job"],
        }[rendezvous]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *options]
        command = [*launcher, f"--nproc-per-node={2 - node}", *arguments]
        agents.append(nodes.start(node, command, OMP_NUM_THREADS="1"))
    return "".join(output_of(agent) for agent in agents)


def test_it_starts_a_native_program(nodes):
    assert_healthy(torchrun(nodes, "static", ["--no-python", *DOCTOR]), [FIRST, FIRST, SECOND])


@pytest.mark.parametrize(("rendezvous", "victim"), [("c10d", 0), ("static", 2)])
def test_a_restart_resumes_and_ends_as_an_uninterrupted_run(nodes, rendezvous, victim):
    program = Path(__file__).parent / "programs/resume.py"
    torchrun(nodes, rendezvous, ["--max-restarts=1", program, nodes.folder, str(victim)])
    for rank in range(3):
        resumed = torch.load(nodes.folder / f"interrupted-{rank}.pt")
        expected = torch.load(nodes.folder / f"uninterrupted-{rank}.pt")
        assert (resumed["start"], expected["start"]) == (3, 0)
        torch.testing.assert_close(resumed["weights"], expected["weights"], rtol=0, atol=1e-12)
