"""srun and sbatch, on a real Slurm cluster of two nodes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from doctor import DOCTOR, assert_healthy
from nodes import NAMES
from ranks import free_port
from slurm import start_slurm

FIRST, SECOND = NAMES


@pytest.fixture
def slurm(nodes):
    """Runs a command on the cluster's first node."""
    variables = start_slurm(nodes)
    return lambda *command: nodes.run(0, list(command), **variables)


@pytest.mark.parametrize(
    ("options", "layout"),
    [
        (f"-n 2 -w {SECOND}", [SECOND, SECOND]),
        ("-n 3 -N 2", [FIRST, FIRST, SECOND]),
        ("-n 3 -N 2 --mpi=pmi2 -m cyclic", [FIRST, SECOND, FIRST]),
        (f"-n 3 -m arbitrary -w {SECOND},{FIRST},{SECOND}", [SECOND, FIRST, SECOND]),
        (f"-n 1 -w {SECOND} isograd doctor : -n 2 -w {FIRST}", [SECOND, FIRST, FIRST]),
    ],
    ids=["one-node", "two-nodes", "pmi2", "arbitrary", "heterogeneous"],
)
def test_srun_needs_no_wrapper(slurm, options, layout):
    assert_healthy(slurm("srun", *options.split(), *DOCTOR), layout)


def test_steps_that_start_at_once_stay_apart(slurm, nodes):
    # Each rank 1 waits for the ranks 0 of all steps, so that the start-ups overlap.
    steps = {"a": "-N 2", "b": "-N 2", "c": f"-N 1 -w {FIRST}", "d": f"-N 1 -w {FIRST}"}
    (nodes.folder / "task").write_text(
        "if [ $SLURM_PROCID = 0 ]; then touch $1.up; else\n"
        "  until ls a.up b.up c.up d.up >/dev/null 2>&1; do sleep 0.1; done; sleep 2\n"
        "fi; exec isograd doctor\n"
    )
    script = "".join(
        f"srun --overlap -n 2 {where} sh task {step} >{step} 2>&1 & "
        for step, where in steps.items()
    )
    slurm("salloc", "-N2", "-n8", "sh", "-c", script + "wait")
    for step in steps:
        assert_healthy((nodes.folder / step).read_text(), [FIRST, SECOND if step < "c" else FIRST])


def test_a_batch_script_without_srun_is_a_world_of_one(slurm, nodes):
    slurm("sbatch", "--wait", "-N2", "-n4", "--output=out", "--wrap", " ".join(DOCTOR))
    assert_healthy((nodes.folder / "out").read_text(), [FIRST])


def test_so_is_one_that_a_step_submitted(slurm, nodes):
    submit = "[ $SLURM_PROCID = 1 ] || sbatch --wait -N2 -n2 --output=out --wrap 'isograd doctor'"
    slurm("srun", "-N2", "-n2", "sh", "-c", submit)
    assert_healthy((nodes.folder / "out").read_text(), [FIRST])


@pytest.mark.parametrize("step", ["batch", "0"])
def test_only_the_daemons_title_tells_such_a_script_from_a_step(step):
    """With the values of Slurm 22.05.8, for where it is not installed."""
    values = {"JOB_ID": "19", "PROCID": "0", "STEP_ID": "0", "STEP_NODELIST": "127.0.0.1"}
    values |= {"STEP_NUM_NODES": "2", "STEP_NUM_TASKS": "3"}
    variables = {f"SLURM_{name}": value for name, value in values.items()}
    if step != "batch":
        variables |= {"MASTER_PORT": str(free_port()), "ISOGRAD_TIMEOUT": "0.5"}
    task = subprocess.run(
        [f"slurmstepd: [19.{step}]", "-c", "sh -c 'SLURM_TASK_PID=$$ isograd doctor' 2>&1; true"],
        executable="/bin/sh",
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        text=True,
        timeout=200,
        check=True,
    )
    if step == "batch":
        assert_healthy(task.stdout, [socket.gethostname()])
    else:
        assert "ranks 1 and 2 of 3 had not come" in task.stdout


@pytest.mark.parametrize("where", [f"-w {SECOND}", "-N 2"], ids=["one-node", "two-nodes"])
def test_accelerate_gives_the_ranks_different_batches(slurm, where):
    program = Path(__file__).parent / "programs" / "accelerate_batches.py"
    output = slurm("srun", "-n", "2", *where.split(), sys.executable, str(program))
    said = sorted(line for line in output.splitlines() if line.startswith("process"))
    assert said == ["process 0 of 2 gets [0, 2]", "process 1 of 2 gets [1, 3]"]


def test_an_explicit_rank_wins(slurm):
    place = f"RANK=$((1 - SLURM_PROCID)) WORLD_SIZE=2 MASTER_ADDR={SECOND} MASTER_PORT=29500"
    output = slurm("srun", "-N2", "-n2", "sh", "-c", f"{place} isograd doctor")
    assert_healthy(output, [SECOND, FIRST])
