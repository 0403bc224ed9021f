import gc
import json
import re
import subprocess
import sys
import time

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


def traced(tmp_path, rank_main):
    path = tmp_path / "trace.json"

    def to_the_end(rank):
        result = rank_main(rank)
        gc.collect()  # A trace ends with the job's last object.
        return result

    results = run_ranks(2, to_the_end, environment={"ISOGRAD_TRACE": str(path)})
    events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event["ph"] == "X" and event["pid"] == 0], results


def arguments_of(events, name, key):
    return [event["args"].get(key) for event in events if event["name"] == name]


def test_spans_name_their_step_and_module_beside_the_programs_own_ranges(tmp_path):
    def rank_main(_rank):
        model = nn.ModuleDict({'say "a"': nn.Linear(128, 128), "b": nn.Linear(128, 128)})
        model.forward = lambda x: model["b"](model['say "a"'](x))
        optimizer = isograd.ShardedOptimizer(model.parameters(), torch.optim.AdamW)
        wrapped = isograd.ShardedDataParallel(model, optimizer, model.values(), bucket_cap_mb=0.07)
        for _ in range(3):
            with torch.profiler.record_function("my\nforward"):
                loss = wrapped(torch.ones(128)).sum()
            loss.backward()
            optimizer.step()

    events, _ = traced(tmp_path, rank_main)
    for name in ("my\nforward", "backward", "update"):
        assert arguments_of(events, name, "step") == [0, 1, 2]
    assert arguments_of(events, "unshard", "module") == ['say "a"', "b", "b", 'say "a"'] * 3
    gathers = arguments_of(events, "the gathering of sharded parameters", "module")
    assert {'say "a"', "b"} <= set(gathers)
    assert set(arguments_of(events, "bucket", "module")) == {'say "a"', 'say "a" to b'}
    assert not [event for event in events if event["name"].startswith("isograd:")]


def test_a_pipelines_call_is_one_step(tmp_path):
    def rank_main(_rank):
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
        pipeline = isograd.Pipeline(model, nn.functional.mse_loss, 2, 2, balance=[2, 2])
        for _ in range(3):
            pipeline.forward_backward(torch.ones(4, 4), torch.ones(4, 4))
        return isograd.step_metrics()

    events, (first, second) = traced(tmp_path, rank_main)
    assert arguments_of(events, "forward of part 0", "step") == [0, 0, 1, 1, 2, 2]
    assert set(arguments_of(events, "forward of part 0", "module")) == {"0 to 1"}
    assert first == second
    assert first["steps"] == 2


def test_the_summary_leaves_start_up_out_and_agrees_with_step_metrics(tmp_path, capfd):
    def rank_main(rank):
        model = isograd.DistributedDataParallel(nn.Linear(64, 64))
        time.sleep(3)
        for _ in range(4):
            time.sleep(0.3 * rank)
            model(torch.ones(64)).sum().backward()
        return isograd.step_metrics()

    _, (metrics, _) = traced(tmp_path, rank_main)
    assert json.loads(json.dumps(metrics)) == metrics
    assert (metrics["steps"], metrics["slowest_rank"]) == (3, 1)
    # One of two ranks waits nearly all the time. With the start-up it would be a seventh.
    assert metrics["waiting_share"] > 0.35
    summary = re.search(r"spent (\S+)% .* took (\S+) ms and sent (\S+) KiB", capfd.readouterr().err)
    assert summary.groups() == (
        f"{100 * metrics['waiting_share']:.1f}",
        f"{1000 * metrics['step_seconds']:.1f}",
        f"{int(metrics['bytes_sent']) / 1024:.1f}",
    )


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
