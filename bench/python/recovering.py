"""One rank of a job whose last rank kills itself: recovering.py isograd|torchft|torchrun FOLDER.

The victim writes the time of its death to FOLDER. Rank 0 prints the seconds from then until it has
committed a step that the victim had no part in.
"""

import importlib
import os
import signal
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from workloads import make_workload

import isograd

_FATAL_STEP = 30
_RANK, _RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
_FOLDER = Path(sys.argv[2])
_DEATH = _FOLDER / "death"
_WORKLOAD = make_workload("tiny", _RANK)
_OPTIMIZER = torch.optim.AdamW(_WORKLOAD.model.parameters(), fused=True)

#: Keeps the served stores alive.
_STORES: list[Store] = []

#: Makes one step, and returns how many are done.
Step = Callable[[], int]


def _loss(step: int, model: torch.nn.Module = _WORKLOAD.model) -> torch.Tensor:
    if step == _FATAL_STEP and _RANK == _RANKS - 1 and not _DEATH.exists():
        _DEATH.write_text(repr(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    return _WORKLOAD.loss(model(_WORKLOAD.inputs), _WORKLOAD.targets)


def _with_isograd() -> Step:
    trainer = isograd.ElasticTrainer(_WORKLOAD.model, _OPTIMIZER, _RANKS, sharding=2)

    def step() -> int:
        trainer.step(lambda number, index: _loss(number))
        return trainer.steps

    return step


def _with_torchft() -> Step:
    """Each rank is a replica group of its own."""
    torchft = importlib.import_module("torchft")
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    _STORES.append(store)
    model = _WORKLOAD.model

    def load(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        _OPTIMIZER.load_state_dict(state["optimizer"])

    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timedelta(seconds=5)),
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": _OPTIMIZER.state_dict()},
        min_replica_size=_RANKS - 1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=str(_RANK),
        hostname="127.0.0.1",
        heartbeat_interval=timedelta(milliseconds=int(os.environ["HEARTBEAT_MS"])),
    )

    # Otherwise one rank could train up to the fatal step before the other has come.
    (_FOLDER / f"ready-{_RANK}").touch()
    while len(list(_FOLDER.glob("ready-*"))) < _RANKS:
        time.sleep(0.001)
    time.sleep(0.5)

    def step() -> int:
        manager.start_quorum()
        _OPTIMIZER.zero_grad()
        _loss(manager.current_step()).backward()  # type: ignore[no-untyped-call]
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        flat = torch.cat([each.flatten() for each in gradients])
        manager.allreduce(flat).wait()
        if manager.should_commit():
            for each, part in zip(
                gradients, torch.split(flat, [g.numel() for g in gradients]), strict=True
            ):
                each.copy_(part.view_as(each))
            _OPTIMIZER.step()
        return int(manager.current_step())

    return step


def _with_torchrun() -> Step:
    """Saves a checkpoint after each step, so that a restart loses none."""
    # The agent's store still has the keys of the first attempt.
    store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    fresh = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=fresh, rank=_RANK, world_size=_RANKS)
    path, steps = _FOLDER / "checkpoint", 0
    if path.exists():
        weights, state, steps = torch.load(path)
        _WORKLOAD.model.load_state_dict(weights)
        _OPTIMIZER.load_state_dict(state)
    model = torch.nn.parallel.DistributedDataParallel(_WORKLOAD.model)

    def step() -> int:
        nonlocal steps
        if _RANK == 0:
            draft = path.with_suffix(".draft")
            torch.save([_WORKLOAD.model.state_dict(), _OPTIMIZER.state_dict(), steps], draft)
            draft.replace(path)
        _OPTIMIZER.zero_grad()
        _loss(steps, model).backward()  # type: ignore[no-untyped-call]
        _OPTIMIZER.step()
        steps += 1
        return steps

    return step


def main() -> None:
    step = {"isograd": _with_isograd, "torchft": _with_torchft, "torchrun": _with_torchrun}[
        sys.argv[1]
    ]()
    while step() <= _FATAL_STEP:
        pass
    if _RANK == 0:
        print("seconds", time.monotonic() - float(_DEATH.read_text()), flush=True)
    # torchft's threads would keep the process alive.
    os._exit(0)


if __name__ == "__main__":
    main()
