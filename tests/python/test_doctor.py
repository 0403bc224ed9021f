"""`isograd doctor` on one host. The tests of the other launchers use it too."""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import torch

import isograd
from doctor import DOCTOR, assert_healthy, rows_of
from ranks import free_port

TORCH = re.match(r"\d+\.\d+\.\d+", torch.__version__)[0]


def run(command, **variables):
    return subprocess.run(
        command,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )


def with_fault_on_rank_1(fault):
    library = Path(shutil.which("isograd")).parents[1] / "lib/libtest_faults.so"
    script = f'[ $RANK = 1 ] && export FAULT={fault}; LD_PRELOAD="$0" isograd doctor; echo ended $?'
    job = run(["isograd", "run", "-n", "3", "sh", "-c", script, library])
    assert job.stdout.count("ended 1") == 3, job
    return job


def test_alone_it_shows_a_world_of_one():
    job = run(DOCTOR)
    assert (job.returncode, job.stderr) == (0, "")
    assert_healthy(job.stdout, [socket.gethostname()])


def test_it_shows_the_versions_of_each_rank():
    job = run(["isograd", "run", "-n", "3", *DOCTOR])
    assert (job.returncode, job.stderr) == (0, "")
    assert_healthy(job.stdout, [socket.gethostname()] * 3)
    assert [row[-2:] for row in rows_of(job.stdout)] == [[isograd.__version__, TORCH]] * 3


def test_versions_that_differ_fail_it():
    job = with_fault_on_rank_1("version")
    odd = f"1.2.3 (built for {TORCH})"
    assert [row[-1] for row in rows_of(job.stdout)] == [TORCH, odd, TORCH]
    assert (
        f"LibTorch differ between ranks: {odd} on rank 1; {TORCH} on ranks 0 and 2." in job.stderr
    )


def test_one_wrong_element_on_one_rank_fails_it():
    job = with_fault_on_rank_1("sum")
    assert "1 KiB: correct" in job.stdout
    assert "16 MiB: WRONG" in job.stdout
    assert "wrong sum on rank 1. On rank 1, element 1000 is 748 instead of 747." in job.stderr


def test_a_failed_start_names_its_cause():
    job = run(DOCTOR, RANK="0")
    assert (job.returncode, job.stdout) == (1, "")
    assert job.stderr.startswith("isograd: WORLD_SIZE is not set")

    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    job = run(DOCTOR, RANK="0", WORLD_SIZE="2", ISOGRAD_TIMEOUT="0.5", **meeting)
    assert (job.returncode, job.stdout) == (1, "")
    assert "rank 1 of 2 had not come" in job.stderr
