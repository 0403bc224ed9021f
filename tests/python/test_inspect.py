"""`isograd inspect`, and the progress of long calls."""

import fcntl
import json
import os
import pty
import re
import subprocess

import pytest
import torch
from torch import nn

import isograd
from ranks import run_ranks

ODD = "é\x1b[2J\x9b\n"


def inspect(*arguments, status=0):
    command = ["isograd", "inspect", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    return done.stdout or done.stderr


@pytest.fixture
def path(tmp_path):
    def rank_main(_rank):
        model = nn.ModuleDict({name: nn.Linear(100, 100) for name in ("début", ODD, "tied")})
        model["tied"].weight = model["début"].weight
        model["tied"].bias.requires_grad = False
        optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.AdamW, lr=0.25)
        sum(each.sum() for each in model.parameters()).backward()
        optimizer.step()
        extra = {"step": 7, ODD: ODD, 3: (float("inf"), torch.ones(2)), "x": {"tensor": {"a": 1}}}
        isograd.save(tmp_path / "saved", model, optimizer, extra, exclude_frozen=True)

    run_ranks(2, rank_main)
    return tmp_path / "saved"


def test_json_has_the_tensors_the_optimizer_and_extra(path):
    found = json.loads(inspect(path, "--json"))
    assert (found["ranks"], found["damage"], found["checksums_read"]) == (2, None, False)
    assert found["bytes"] == sum(part.stat().st_size for part in path.glob("parts-*/*"))
    weight = {"tensor": {"dtype": "float32", "shape": [100, 100], "bytes": 40000}}
    assert found["model"]["bytes"] == 2 * 40400
    assert found["model"]["entries"][f"{ODD}.weight"] == weight
    assert found["model"]["entries"]["tied.bias"] == {"frozen": [100]}
    assert found["optimizer"]["kind"] == "AdamW"
    assert found["optimizer"]["groups"][0]["settings"]["lr"] == 0.25
    assert found["optimizer"]["states"]["début.weight"]["exp_avg"] == weight
    pair = ["inf", {"tensor": {"dtype": "float32", "shape": [2], "bytes": 8}}]
    assert found["extra"] == {"step": 7, ODD: ODD, "3": pair, "x": {"tensor": {"a": 1}}}


def test_the_text_has_them_too_and_cannot_act_on_a_terminal(path):
    said = inspect(path)
    for line in [
        r"début\.weight +\[100,100\] float32, 39\.1 KiB",
        r"Optimizer: AdamW",
        r"lr +0\.25",
        r"state exp_avg, parameters: 4",
        r"step +7",
    ]:
        assert re.search(line, said), said
    assert said.replace("\n", "").isprintable()


def test_only_verify_reads_the_tensors(path):
    assert "Whole: all checksums are right" in inspect(path, "--verify")
    part = next(path.glob("parts-*/rank-00001.*"))
    contents = bytearray(part.read_bytes())
    contents[-5000] ^= 1
    part.write_bytes(contents)
    assert "All files have their sizes" in inspect(path)
    assert "checksum" in json.loads(inspect(path, "--verify", "--json", status=1))["damage"]
    part.unlink()
    assert re.search(r"(?s)Optimizer: .*Not whole: .*rank-00001", inspect(path, status=1))
    assert "There is no checkpoint" in inspect(path.parent, status=1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_save_shows_its_progress_once_and_only_on_a_terminal(path, is_terminal):
    reader, writer = pty.openpty() if is_terminal else os.pipe()

    def rank_main(rank):
        os.dup2(writer, 2)
        model = isograd.DistributedDataParallel(nn.Linear(512, 512, bias=False))
        isograd.save(path, model)
        if rank == 0:
            # Another process holds the save up for two seconds.
            with (path / ".isograd-lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
                holder = subprocess.Popen(["sleep", "2"], pass_fds=[lock.fileno()])
        isograd.save(path, model)
        if rank == 0:
            holder.wait()

    run_ranks(2, rank_main)
    os.write(writer, b"end")
    said = b""
    while not said.endswith(b"end"):
        said += os.read(reader, 1 << 16)
    os.close(reader)
    os.close(writer)
    if is_terminal:
        assert re.search(rb"saving   0% of 1.0 MiB, 1 s\r.*100% of 1.0 MiB, \d+ s\r\nend", said)
    else:
        assert said == b"end"
