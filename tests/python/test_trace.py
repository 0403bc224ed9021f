import json
import subprocess
import sys

import torch
from torch import nn

import isograd
from ranks import run_ranks

PROGRAM = """
import os, torch, isograd
os.chdir("/")
isograd.init()
model = isograd.DistributedDataParallel(torch.nn.Linear(4, 4))
for _ in range(3):
    model(torch.ones(4)).sum().backward()
"""


def launch(folder, *words):
    command = ["isograd", "run", "-n", "2", *words]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, timeout=120, check=False
    )


def test_the_launcher_writes_one_timeline_and_one_summary(tmp_path):
    done = launch(tmp_path, "--trace", "out.json", sys.executable, "-c", PROGRAM)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("isograd: 2 ranks spent") == 1
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    assert sorted(e["pid"] for e in events if e["name"] == "backward") == [0, 0, 0, 1, 1, 1]
    titles = {e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert titles == {"rank 0", "rank 1"}


def test_a_forgotten_file_name_does_not_cost_the_script(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    done = launch(tmp_path, "--trace", "train.py", "true")
    assert (done.returncode, "not a trace of isograd's" in done.stderr) == (1, True)
    assert (tmp_path / "train.py").read_text() == PROGRAM


def test_the_spans_appear_in_torchs_profiler():
    def rank_main(_rank):
        model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))
        optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.AdamW)
        model = isograd.ShardedDataParallel(model, optimizer, bucket_cap_mb=0.07)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for _ in range(2):
                model(torch.ones(128)).sum().backward()
                optimizer.step()
            torch.distributed.all_reduce(torch.ones(1), async_op=True).wait()
        return [event.name for event in profile.events()]

    for names in run_ranks(2, rank_main):
        counts = [names.count(f"isograd: {name}") for name in ("backward", "update", "bucket")]
        assert counts == [2, 2, 6]
        assert "isograd: all_reduce" in names
