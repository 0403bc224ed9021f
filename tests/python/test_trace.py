import json
import subprocess
import sys

import torch
import torch.distributed as dist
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
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        return [event.name for event in profile.events()]

    for names in run_ranks(2, rank_main):
        counts = [names.count(f"isograd: {name}") for name in ("backward", "update", "bucket")]
        assert counts == [2, 2, 6]
        assert "isograd: all_reduce" in names


def test_the_backends_events_are_named_as_gloos_and_have_its_shapes():
    def rank_main(rank):
        def events_of(group):
            tensor, parts = torch.ones(2, 3), [torch.ones(2, 3), torch.ones(2, 3)]
            with torch.autograd.profiler.profile(record_shapes=True) as profile:
                dist.all_reduce(tensor, group=group)
                dist.broadcast(tensor[0], 0, group, async_op=True).wait()
                dist.reduce(tensor, 0, group=group)
                dist.all_gather(parts, tensor, group)
                dist.gather(tensor, None if rank else parts, 0, group)
                dist.scatter(tensor, None if rank else parts, 0, group)
                dist.all_to_all_single(parts[0], tensor, group=group)
                dist.barrier(group)
                for source in 0, None:
                    dist.recv(tensor, source, group) if rank else dist.send(tensor, 1, group)
            prefix = f"{dist.get_backend(group)}:"
            return sorted(
                (event.name.removeprefix(prefix), event.input_shapes, event.is_async)
                for event in profile.function_events
                if event.name.startswith(prefix) and " " not in event.name
            )

        ours = events_of(dist.group.WORLD)
        assert len(ours) == 10
        assert ours == events_of(dist.new_group(backend="gloo"))

    run_ranks(2, rank_main)
