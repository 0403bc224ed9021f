"""`comm_of`, which gives a communicator for any process group."""

import gc
import os
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import isograd
from isograd._groups import comm_of
from ranks import run_ranks

BACKENDS = ["isograd", "gloo"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_channel_has_the_groups_ranks_and_shared_memory(backend):
    def run(rank):
        world = comm_of(None)
        assert world is comm_of(dist.group.WORLD)
        assert (world.rank, world.size, world.transport) == (rank, 3, "shm")

        pair = dist.new_group([0, 2], timeout=timedelta(seconds=40))
        if rank == 1:
            with pytest.raises(isograd.UsageError, match="member"):
                comm_of(pair)
        else:
            comm = comm_of(pair)
            assert (comm.rank, comm.size, comm.timeout.seconds) == (rank // 2, 2, 40)

    run_ranks(3, run, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_default_timeout_comes_from_the_environment(backend):
    def run(_):
        return comm_of(None).timeout

    timeouts = run_ranks(2, run, backend=backend, environment={"ISOGRAD_TIMEOUT": "50"})
    assert timeouts == [timedelta(seconds=50)] * 2


def test_companion_channel_ends_with_its_group():
    def run(_):
        comm = weakref.ref(comm_of(None))
        assert comm() is not None
        dist.destroy_process_group()
        gc.collect()
        assert comm() is None

    run_ranks(2, run, backend="gloo")


def test_init_exports_torchruns_variables_and_replaces_its_own(tmp_path):
    names = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]

    def run(rank):
        for name in [*names, "MASTER_ADDR", "MASTER_PORT"]:
            del os.environ[name]
        for place in (rank, 1 - rank):
            isograd.init(f"file://{tmp_path}/store", rank=place, world_size=2)
            assert [os.environ[name] for name in names] == [str(place), "2"] * 2
            dist.destroy_process_group()
        assert isograd.init().size() == 1
        assert not {*names, "MASTER_ADDR", "ISOGRAD_EXPORTED"} & os.environ.keys()

    run_ranks(2, run, backend=None)


def test_options_for_another_backend_are_ignored():
    def run(rank):
        count = torch.ones(1)
        dist.all_reduce(count, group=dist.new_group(pg_options=dist.ProcessGroupGloo._Options()))
        assert count.item() == 2
        with pytest.raises(isograd.UsageError, match="takes no pg_options"):
            dist.new_group(pg_options={"fast": True})

    run_ranks(2, run)


def test_a_group_can_be_split():
    def run(rank):
        # `dist.split_group` makes this call, but only where there is an accelerator.
        members = [rank % 2, rank % 2 + 2]
        half = dist.group.WORLD.split_group(members, timedelta(seconds=40), group_name="half")
        total = torch.tensor([rank])
        half.allreduce([total]).wait()
        assert (half.rank(), total.item()) == (rank // 2, sum(members))
        assert comm_of(half).timeout == timedelta(seconds=40)

    run_ranks(4, run)


@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_a_changed_timeout_applies_to_wrappers_too(transport, tmp_path):
    def run(rank):
        model = isograd.DistributedDataParallel(torch.nn.Linear(2, 2))
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
            with pytest.raises(isograd.TimeoutError, match=r"0\.5 s"):
                model(torch.ones(2)).sum().backward()
            (tmp_path / "timed out").touch()
        while not (tmp_path / "timed out").exists():
            time.sleep(0.05)

    run_ranks(2, run, environment={"ISOGRAD_TRANSPORT": transport})


def test_missing_default_group_is_an_error():
    with pytest.raises(isograd.UsageError, match=r"isograd\.init\(\)"):
        comm_of(None)


def test_init_goes_on_when_the_gpu_cannot_be_used(monkeypatch):
    def refuse():
        raise RuntimeError("The driver is too old.")

    def run(rank):
        with pytest.warns(UserWarning, match="without the GPU: The driver is too old"):
            isograd.init()
        return dist.get_backend()

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", refuse)
    assert run_ranks(2, run, backend=None) == ["isograd"] * 2


def test_init_falls_back_to_gloo_for_a_shared_gpu(monkeypatch, capfd):
    def run(rank):
        isograd.init()
        dist.barrier()
        return dist.get_backend_config(), dist.group.WORLD.name()

    monkeypatch.setattr(isograd._init, "_select_gpu", lambda world: "the-uuid")
    assert run_ranks(2, run, backend=None) == [("cpu:isograd,cuda:gloo", "gloo")] * 2
    assert "ranks 0 and 1 share the device the-uuid" in capfd.readouterr().err
