"""An elastic job under `isograd run`, Slurm and torchrun, and between hosts."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from elastic import Job, Program, alone, die
from nodes import ADDRESSES, NAMES
from slurm import start_slurm

PROGRAM = [sys.executable, str(Path(__file__).parent / "programs/elastic_job.py")]
FINISHED = "has the bits of one process"


def launch(folder, command, **environment):
    job = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=200,
        check=False,
    )
    return job.returncode, job.stdout


@pytest.mark.parametrize(
    ("options", "fault", "size", "line"),
    [
        ("--max-restarts 3", "SIGKILL", 2, "rank 0 was killed by SIGKILL. Starting replacement 1"),
        ("", "SIGSTOP", 1, "rank 0 does not answer, and is not replaced"),
    ],
)
def test_isograd_run_goes_on_and_replaces_only_the_lost_rank(tmp_path, options, fault, size, line):
    command = ["isograd", "run", "-n", "2", *options.split(), *PROGRAM, fault, str(size)]
    status, output = launch(tmp_path, command, ISOGRAD_PEER_TIMEOUT="3")
    assert (status, output.count(FINISHED)) == (0, size), output
    assert line in output
    assert "replacement 2" not in output


@pytest.mark.parametrize(
    ("options", "fault", "status", "line"),
    [
        ("--min-ranks 2", "SIGKILL", 137, "Only 1 of the 2 ranks"),
        ("--max-restarts 3", "raise", 1, "failed in micro-batch 0 of step 2: ValueError: a bad"),
    ],
)
def test_isograd_run_fails_if_the_job_does(tmp_path, options, fault, status, line):
    outcome = launch(
        tmp_path, ["isograd", "run", "-n", "2", *options.split(), *PROGRAM, fault, "2"]
    )
    assert outcome[0] == status, outcome[1]
    assert line in outcome[1]
    assert "replacement" not in outcome[1]


def test_sigterm_does_not_wait_for_a_replacement_that_has_not_joined(tmp_path):
    script = """if True:
        import os, pathlib, signal, time
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
            pathlib.Path("replacing").touch()
            time.sleep(1000)
        import isograd, torch
        model = torch.nn.Linear(1, 1)
        trainer = isograd.ElasticTrainer(model, torch.optim.SGD(model.parameters()), 2)
        while not isograd.should_stop():
            trainer.step(lambda step, index: model(torch.ones(1)).sum())
            if trainer.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if os.path.exists("replacing"):
                os.kill(os.getppid(), signal.SIGTERM)
        print("has stopped")
    """
    options = ["-n", "2", "--max-restarts", "1", "--grace", "1000"]
    status, output = launch(tmp_path, ["isograd", "run", *options, sys.executable, "-c", script])
    assert (status, output.count("has stopped")) == (-signal.SIGTERM, 1), output


def test_isograd_run_refuses_more_min_ranks_than_ranks(tmp_path):
    status, output = launch(tmp_path, ["isograd", "run", "-n", "2", "--min-ranks", "3", "true"])
    assert (status, output) == (2, "isograd: --min-ranks 3 is more than the 2 ranks of -n.\n")


def test_torchrun_restarts_all_ranks(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *meeting, "--max-restarts=1", *PROGRAM, "SIGKILL", "2"]
    status, output = launch(tmp_path, command, OMP_NUM_THREADS="1")
    assert (status, output.count(FINISHED)) == (0, 2), output


def test_under_slurm_another_step_replaces_rank_0_from_another_node(nodes):
    program = " ".join([*PROGRAM, "SIGKILL", "2"])
    script = f"""
        export MASTER_PORT=29500 ISOGRAD_SECRET=a-secret-for-this-test
        MASTER_ADDR={NAMES[0]} srun --overlap --kill-on-bad-exit=0 --wait=0 -N 2 -n 2 {program} &
        until [ -e fault ]; do sleep 0.1; done
        MASTER_ADDR={NAMES[1]} srun --overlap -N 1 -n 1 -w {NAMES[0]} {program}
        wait
    """
    output = nodes.run(0, ["salloc", "-N2", "-n4", "sh", "-c", script], **start_slurm(nodes))
    assert output.count(FINISHED) == 2, output
    assert f"on {NAMES[0]} joined as rank 1" in output


@pytest.mark.parametrize("level", [0, 3])
def test_without_exact_hosts_reduce_once_a_step_and_outlive_a_whole_host(tmp_path, hosts, level):
    def sent():
        (line,) = (x for x in Path("/proc/net/dev").read_text().splitlines() if "wire:" in x)
        return int(line.split()[9])

    def train(rank):
        with Path("/var/run/netns", hosts[rank // 2]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        program = Program(level, microbatches=16, optimizer=torch.optim.SGD).train(1)
        before = sent()
        program.train(2)
        in_a_step = sent() - before
        program.train(4, after_step=lambda: rank >= 2 and die())
        return in_a_step, program.result()

    expected = alone(tmp_path, 4, microbatches=16, optimizer=torch.optim.SGD)
    with Job(tmp_path, MASTER_ADDR=ADDRESSES[0]) as job:
        in_a_step, result = job.outcomes(job.found(4, train))[0]
    for name, values in expected.items():
        one, other = (
            torch.frombuffer(bytearray(x), dtype=torch.float32) for x in (values, result[name])
        )
        torch.testing.assert_close(one, other)
    # A reduction for each of the four rounds would send at least four times the model.
    assert level == 3 or in_a_step < 2 * sum(map(len, expected.values()))
