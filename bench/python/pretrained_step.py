"""Times a level-3 step of a pretrained model beside FSDP2's. Each case is the name of a model."""

from collections.abc import Mapping
from functools import partial

import sharders
import torch
import torch.distributed as dist
from rounds import Contender, Plan, compete, record_setup
from sharded_step import best_of
from step import run_on_cpus

from pretrained import LOADERS, PRECISION, folder_of, loss_of


def measure(
    name: str, groups: Mapping[str, dist.ProcessGroup], plan: Plan, device: torch.device
) -> None:
    folder = folder_of(name)
    record_setup({"param_dtype": str(PRECISION)})
    losses = []

    def enter(loader: str, settings: str, group: dist.ProcessGroup | None) -> Contender:
        sharded = LOADERS[loader](folder, group)
        contender = Contender(loader, settings, partial(sharders.step, sharded, loss_of))
        loss = loss_of(sharded[0])
        torch.autograd.backward(loss)
        losses.append(loss.item())
        if not abs(losses[-1] / losses[0] - 1) < 0.01:
            raise RuntimeError(
                f"{loader}'s loss after some steps is {losses[-1]}, not {losses[0]}."
            )
        return contender

    ours = enter("isograd", "default", None)
    theirs = best_of((enter("FSDP2", *each) for each in groups.items()), plan)
    compete(name, [ours, theirs], plan)


if __name__ == "__main__":
    run_on_cpus(measure)
