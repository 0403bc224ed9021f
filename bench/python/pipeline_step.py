"""Times forward and backward in two stages. Each case is the name of a workload.

A micro-batch is the workload's usual batch.
"""

import gc
import time
import weakref
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from gloo_groups import gloo_groups
from rounds import Contender, compete, record_setup, start
from torch import nn
from torch.distributed import pipelining
from workloads import Workload, in_two_stages, make_workload

import isograd

_MICROBATCHES = 8


def _staged(workload: str, microbatches: int) -> Workload:
    work = make_workload(workload, 0)
    inputs = torch.cat([work.inputs] * microbatches)
    targets = torch.cat([work.targets.view(len(work.inputs), -1)] * microbatches)

    def loss(output: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return work.loss(output.flatten(0, -2), expected.view(-1, *work.targets.shape[1:]))

    return Workload(in_two_stages(work.model), inputs, targets, loss)


def _own_stage(work: Workload) -> nn.Module:
    return work.model.get_submodule(str(dist.get_rank()))


def _ours(work: Workload, microbatches: int, schedule: str = "1f1b") -> Callable[[], object]:
    pipeline = isograd.Pipeline(work.model, work.loss, 2, microbatches, schedule=schedule)
    return partial(pipeline.forward_backward, work.inputs, work.targets)


def _torchs(work: Workload, schedule: str, group: dist.ProcessGroup) -> Callable[[], object]:
    rank = dist.get_rank()
    stage = pipelining.PipelineStage(_own_stage(work), rank, 2, torch.device("cpu"), group=group)
    step = getattr(pipelining, f"Schedule{schedule}")(stage, _MICROBATCHES, work.loss).step
    if rank == 0:
        return partial(step, work.inputs)
    return partial(step, target=work.targets, return_outputs=False)


def _ideal(workload: str) -> Callable[[], None]:
    """The slower stage's micro-batches and one of the other's, with nothing sent."""
    work = _staged(workload, 1)
    stage = _own_stage(work)
    hidden = work.model.get_submodule("0")(work.inputs).detach().requires_grad_()

    def microbatch() -> None:
        if dist.get_rank() == 0:
            torch.autograd.backward(stage(work.inputs), hidden)
        else:
            torch.autograd.backward(work.loss(stage(hidden), work.targets))

    def all_microbatches() -> None:
        stage.zero_grad()
        for _ in range(_MICROBATCHES):
            microbatch()

    all_microbatches()
    seconds = torch.zeros(2)
    began = time.perf_counter()
    all_microbatches()
    seconds[dist.get_rank()] = time.perf_counter() - began
    dist.all_reduce(seconds)
    is_faster = seconds.argmin() == dist.get_rank()

    def step() -> None:
        all_microbatches()
        dist.barrier()
        if is_faster:
            microbatch()
        dist.barrier()

    return step


def _enter(
    workload: str, name: str, settings: str, make: Callable[[Workload], Callable[[], object]]
) -> Contender:
    """Checks the gradients first, except a tied weight's, which torch leaves unsummed."""
    work, reference = _staged(workload, _MICROBATCHES), _staged(workload, 1)
    run, stage = make(work), _own_stage(work)

    def step() -> None:
        stage.zero_grad()
        run()

    step()
    step()
    torch.autograd.backward(reference.loss(reference.model(reference.inputs), reference.targets))
    for (key, own), expected in zip(
        stage.named_parameters(), _own_stage(reference).parameters(), strict=True
    ):
        assert own.grad is not None
        assert expected.grad is not None
        error = torch.dist(own.grad, expected.grad) / expected.grad.norm()
        if not error < 1e-3 and (name == "isograd" or not key.endswith("words")):
            raise RuntimeError(f"{name} gave {key} a gradient with a relative error {error}.")
    return Contender(name, settings, step)


class _Saved:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()


def _activations(workload: str, schedule: str, microbatches: int) -> float:
    """The most mebibytes that this rank's graphs hold at once, apart from weights and inputs."""
    work = _staged(workload, microbatches)
    given = {each.untyped_storage().data_ptr() for each in (*work.model.parameters(), work.inputs)}
    alive: weakref.WeakSet[_Saved] = weakref.WeakSet()
    most = 0

    def pack(tensor: torch.Tensor) -> _Saved:
        alive.add(saved := _Saved(tensor))
        return saved

    def measure(*unused: object) -> None:
        nonlocal most
        storages = (each.tensor.untyped_storage() for each in alive)
        sizes = {each.data_ptr(): each.nbytes() for each in storages}
        most = max(most, sum(size for address, size in sizes.items() if address not in given))

    _own_stage(work).register_forward_hook(measure)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.tensor):
        _ours(work, microbatches, schedule)()
    return most / 2**20


def main() -> None:
    plan = start()
    groups = gloo_groups()
    for workload in plan.cases:
        for schedule in "1f1b", "gpipe":
            sizes = ", ".join(f"{_activations(workload, schedule, n):.1f}" for n in (2, 8, 32))
            key = f"MiB of activations on stage 0 of {workload} in {schedule}"
            record_setup({f"{key} at 2, 8 and 32 micro-batches": sizes})
        contenders = [
            Contender("ideal", "default", _ideal(workload)),
            _enter(workload, "isograd", "default", partial(_ours, microbatches=_MICROBATCHES)),
        ]
        for threads, group in groups.items():
            for schedule in "1F1B", "GPipe":
                make = partial(_torchs, schedule=schedule, group=group)
                contenders.append(_enter(workload, "torch", f"{schedule}, {threads}", make))
        compete(workload, contenders, plan)
        del contenders
        gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
