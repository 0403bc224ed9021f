"""save_async and CheckpointManager."""

import contextlib
import fcntl
import os
import random
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import isograd
from ranks import run_ranks
from sharded import ShardedTwins, Stack, every_level


@contextlib.contextmanager
def being_read(checkpoint):
    """Keeps saves away from the checkpoint."""
    with (checkpoint / ".isograd-lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        yield


def names_in(folder):
    return sorted(each.name for each in folder.iterdir())


def save_steps(manager, *steps):
    for step in steps:
        manager.save(step, extra={"step": step, "values": torch.full((1000,), step)})
    manager.wait()


def flip_last_byte(file):
    contents = bytearray(file.read_bytes())
    contents[-1] ^= 1
    file.write_bytes(contents)


@pytest.mark.parametrize("transport", ["auto", "gloo"])
@every_level
def test_it_holds_the_moment_of_the_call_while_training_goes_on(tmp_path, level, transport):
    def rank_main(rank):
        twins = ShardedTwins(level)
        isograd.save(tmp_path / "background", twins.model, twins.optimizer)
        twins.train(2)
        extra = {"losses": [1.0], "counts": np.arange(3), "total": torch.zeros(1)}
        isograd.save(tmp_path / "blocking", twins.model, twins.optimizer, extra, rank_state=rank)
        os.chdir(tmp_path)
        with being_read(tmp_path / "background"):
            handle = isograd.save_async(
                "background", twins.model, twins.optimizer, extra, rank_state=rank
            )
            os.chdir("/")
            extra["losses"].append(2.0)
            extra["counts"] += 1
            extra["total"] += 1
            twins.train(2)
            assert not handle.done()
        handle.wait()
        assert handle.done()

    run_ranks(3, rank_main, environment={"ISOGRAD_TRANSPORT": transport})
    blocking, background = (
        [part.read_bytes() for part in sorted(tmp_path.glob(f"{name}/parts-*/*"))]
        for name in ("blocking", "background")
    )
    assert len(background) == 3
    assert background == blocking
    assert isograd.load(tmp_path / "background")["losses"] == [1.0]


def test_its_buffer_is_used_again(tmp_path):
    def rank_main(_rank):
        values = torch.ones(2**24)

        def resident():
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        isograd.save_async(tmp_path / "small", extra=0).wait()
        before = resident()
        for step in range(4):
            handle = isograd.save_async(tmp_path / "large", extra=[values, "x" * step])
        handle.wait()
        assert 0.9 < (resident() - before) / values.nbytes < 1.2

    run_ranks(1, rank_main)


def test_bad_arguments_are_refused_at_once_on_all_ranks(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")

    def rank_main(rank):
        model = isograd.DistributedDataParallel(nn.Linear(2, 2))
        with pytest.raises(isograd.UsageError, match=r"notes\.txt"):
            isograd.save_async(tmp_path, model)
        with pytest.raises(isograd.UsageError, match="rank 1: rank_state is a set"):
            isograd.save_async(tmp_path / "a", model, rank_state={1} if rank else None)
        with pytest.raises(isograd.UsageError, match="one called save and the other save_async"):
            (isograd.save_async if rank else isograd.save)(tmp_path / "a", model)
        with pytest.raises(isograd.UsageError, match="the same step on all ranks"):
            isograd.CheckpointManager(tmp_path / "b").save(rank, model)
        with model.join():
            if rank == 0:
                model(torch.ones(2)).sum().backward()
                with pytest.raises(isograd.UsageError, match="would miss this save"):
                    isograd.save_async(tmp_path / "a", model)
        isograd.save_async(tmp_path / "a", model).wait()

    run_ranks(2, rank_main)


def test_a_save_after_a_fatal_error_is_not_lost_to_the_one_in_flight(tmp_path, capfd):
    def rank_main(rank):
        model = isograd.DistributedDataParallel(nn.Linear(2, 2))
        isograd.save(tmp_path / "a", model, extra=1)
        with being_read(tmp_path / "a"):
            isograd.save_async(tmp_path / "a", model, extra=2)
            dist.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            with pytest.raises(isograd.PeerError):
                dist.barrier()
        isograd.save(tmp_path / "rescued", model, extra=3)

    run_ranks(2, rank_main, may_die=[1])
    assert [isograd.load(tmp_path / name) for name in ("a", "rescued")] == [1, 3]
    assert "The background save to" in capfd.readouterr().err


AT_EXIT = """
import resource, torch, isograd
isograd.init()
model = isograd.DistributedDataParallel(torch.nn.Linear(2000, 2000))
isograd.save_async("first", model, extra=1)
isograd.save_async("second", model, extra=2)
if {fails}:
    isograd.load("second")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    isograd.save_async("second", model, extra=3)
torch.distributed.destroy_process_group()
del model
"""


@pytest.mark.parametrize("fails", [False, True])
def test_exit_waits_and_tells_of_an_error_that_nobody_has_seen(tmp_path, fails):
    command = ["isograd", "run", "-n", "2", sys.executable, "-c", AT_EXIT.format(fails=fails)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [isograd.load(tmp_path / name) for name in names_in(tmp_path)] == [1, 2]
    assert done.stderr.count("File too large") == 2 * fails


def test_all_three_random_generators_resume(tmp_path):
    def rank_main(rank):
        generators = [np.random.default_rng(rank), np.random.Generator(np.random.Philox(rank))]

        def draw():
            own = [generator.random() for generator in generators]
            return random.gauss(), np.random.normal(), torch.rand(1).item(), own

        draw()
        states = [random.getstate(), np.random.get_state(), torch.get_rng_state()]
        states += [generator.bit_generator.state for generator in generators]
        isograd.save_async(tmp_path / "a", rank_state=states, process_group=dist.group.WORLD)
        expected = draw()
        states = isograd.load_rank_states(tmp_path / "a")[rank]
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        for generator, state in zip(generators, states[3:], strict=True):
            generator.bit_generator.state = state
        assert draw() == expected

    run_ranks(2, rank_main)


def test_numpys_arrays_come_back_as_arrays_and_its_real_scalars_as_numbers(tmp_path):
    arrays = [np.arange(6).reshape(2, 3).astype(code) for code in "?bBhHiIlLqQefdFD"]
    arrays += [arrays[-1].T[::-1], np.broadcast_to(1.5, (2, 2)), np.empty((0, 3))]
    scalars = [np.float32(0.5), np.int8(-3), np.uint64(2**64 - 1), np.True_, np.complex64(1j)]
    isograd.save(tmp_path / "a", extra=[arrays, scalars, np.arange(3, dtype=">i4")])
    loaded_arrays, loaded_scalars, swapped = isograd.load(tmp_path / "a")
    for loaded, array in zip(loaded_arrays, arrays, strict=True):
        np.testing.assert_array_equal(loaded, array, strict=True)
    assert loaded_scalars == scalars
    assert [type(each) for each in loaded_scalars] == [float, int, int, bool, np.complex64]
    assert swapped.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.array(["a"]), "has NumPy's dtype <U1"),
        (np.array([None]), "has NumPy's dtype object"),
        (np.longdouble(1), "has NumPy's dtype float128"),
        (np.ma.array([1], mask=[True]), "is a MaskedArray"),
    ],
)
def test_an_array_that_would_change_is_refused(tmp_path, value, cause):
    with pytest.raises(isograd.UsageError, match=rf"extra\['x'\] {cause}"):
        isograd.save(tmp_path / "a", extra={"x": value})
    if isinstance(value, np.ndarray):
        isograd.save(tmp_path / "a", extra={"x": value.tolist()})


def test_a_manager_removes_only_what_a_manager_made(tmp_path):
    save_steps(isograd.CheckpointManager(tmp_path), 2, 3)
    isograd.save(tmp_path / "step-00000001", extra="by hand")
    subprocess.run(["cp", "-r", tmp_path / "step-00000002", tmp_path / "best"], check=True)
    (tmp_path / "step-00000000").symlink_to("best")
    (tmp_path / "step-00000003/notes.txt").write_text("mine")

    manager = isograd.CheckpointManager(tmp_path, keep=1)
    save_steps(manager, 99_999_999, np.int64(100_000_000))
    kept = ["best", "step-00000000", "step-00000001", "step-00000003", "step-100000000"]
    assert names_in(tmp_path) == kept
    assert names_in(tmp_path / "step-00000003") == ["notes.txt"]
    assert isograd.load(tmp_path / "best")["step"] == 2
    assert manager.latest() == tmp_path / "step-100000000"


def test_a_failed_save_removes_nothing_and_can_be_repeated(tmp_path):
    def rank_main(_rank):
        manager = isograd.CheckpointManager(tmp_path, keep=1)
        save_steps(manager, 1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        manager.save(2, extra=torch.ones(1000))
        assert manager.latest().name == "step-00000001"
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        with pytest.raises(isograd.Error, match=r"step-00000002.*File too large.*can be repeated"):
            manager.save(3)
        assert names_in(tmp_path) == ["step-00000001"]
        save_steps(manager, 3)
        assert names_in(tmp_path) == ["step-00000003"]

    run_ranks(1, rank_main)


def test_a_checkpoint_that_is_being_read_stays_until_the_next_save(tmp_path, capfd):
    manager = isograd.CheckpointManager(tmp_path, keep=1)
    save_steps(manager, 1)
    with being_read(tmp_path / "step-00000001"):
        save_steps(manager, 2)
    assert isograd.load(tmp_path / "step-00000001")["step"] == 1
    assert "stays until the next save" in capfd.readouterr().err
    save_steps(manager, 3)
    assert names_in(tmp_path) == ["step-00000003"]


@pytest.mark.parametrize("is_collective", [False, True])
def test_latest_skips_what_is_not_whole_and_says_so(tmp_path, capfd, is_collective):
    def save(_rank):
        manager, twins = isograd.CheckpointManager(tmp_path, keep=9), ShardedTwins(3)
        for step in range(1, 6):
            manager.save(step, twins.model, twins.optimizer, step)
        manager.wait()

    run_ranks(3, save)
    flip_last_byte(next(tmp_path.glob("step-00000002/parts-*/rank-00001.*")))
    next(tmp_path.glob("step-00000003/parts-*/rank-00002.*")).unlink()
    (tmp_path / "step-00000004/manifest.json").unlink()
    (tmp_path / "step-00000005").rename(tmp_path / ".step-00000005.isograd-partial")

    def resume(_rank):
        manager = isograd.CheckpointManager(tmp_path)
        return isograd.load(manager.latest(dist.group.WORLD if is_collective else None), Stack())

    assert run_ranks(2, resume) == [1, 1]
    said = capfd.readouterr().err
    for step, cause in enumerate(["checksum", "is missing", "unfinished", "unfinished"], 2):
        lines = [line for line in said.splitlines() if f'step-0000000{step}". ' in line]
        assert len(lines) == (1 if is_collective else 2)
        assert cause in lines[0]


def test_a_run_saves_over_the_damaged_checkpoint_that_it_has_skipped(tmp_path):
    manager, manifest = (
        isograd.CheckpointManager(tmp_path),
        tmp_path / "step-00000002/manifest.json",
    )
    save_steps(manager, 1, 2)
    manifest.write_bytes(bytes(manifest.stat().st_size))
    assert manager.latest().name == "step-00000001"
    save_steps(manager, 2)
    assert manager.latest().name == "step-00000002"

    manifest.write_text(manifest.read_text().replace('"version":1', '"version":99'))
    with pytest.raises(isograd.UsageError, match="Update isograd"):
        manager.latest()
    with pytest.raises(isograd.UsageError, match="Will not save"):
        manager.save(2)
    manifest.unlink()
    manifest.symlink_to(manifest)
    with pytest.raises(isograd.Error, match="Could not open"):
        manager.latest()


def test_a_higher_step_neither_is_removed_nor_pushes_the_new_one_out(tmp_path, capfd):
    manager = isograd.CheckpointManager(tmp_path, keep=1)
    save_steps(manager, 50, 1, 2)
    assert names_in(tmp_path) == ["step-00000002", "step-00000050"]
    assert "has a higher step" in capfd.readouterr().err


def test_a_manager_refuses_what_would_make_a_run_start_again(tmp_path):
    isograd.save(tmp_path / "a", extra=1)
    with pytest.raises(isograd.UsageError, match="is itself a checkpoint"):
        isograd.CheckpointManager(tmp_path / "a").latest()
    with pytest.raises(isograd.Error, match="Not a directory"):
        isograd.CheckpointManager(tmp_path / "a/manifest.json").latest()
    assert isograd.CheckpointManager(tmp_path / "new").latest() is None
    for keep in (0, "3", None):
        with pytest.raises(isograd.UsageError, match="keep"):
            isograd.CheckpointManager(tmp_path, keep)
    for step in (-1, 1.5, 2**70):
        with pytest.raises(isograd.UsageError, match="step"):
            isograd.CheckpointManager(tmp_path).save(step)
    with pytest.raises(isograd.UsageError, match="URL"):
        isograd.CheckpointManager("s3://bucket/run")
