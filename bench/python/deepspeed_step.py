"""Times a step at level 2 beside DeepSpeed's ZeRO. Each case is the name of a workload."""

import gc
from collections.abc import Callable
from functools import partial
from typing import Any

import sharders
import torch
from deepspeed_job import deepspeed_job, setting_up
from rounds import compete
from sharded_step import Case, best_of
from torch import nn

_SETTINGS: dict[str, dict[str, Any]] = {
    "stage 2": {"stage": 2},
    "stage 1": {"stage": 1},
    "stage 2, small buckets": {"stage": 2, "reduce_bucket_size": 2**22},
    "stage 2, all-reduce": {"stage": 2, "reduce_scatter": False},
    "stage 2, scattered gradients": {"stage": 2, "contiguous_gradients": False},
}
_ITS_ADAMW = {"type": "AdamW", "params": {"lr": sharders.ADAMW["lr"], "weight_decay": 0.01}}


class _Engine(nn.Module):
    """Stands for both the model and the optimizer of `sharders.step`."""

    def __init__(self, engine: Any) -> None:
        super().__init__()
        self.forward = engine.forward
        self.step: Callable[[], None] = engine.step

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing: DeepSpeed's step clears the gradients."""


def _zero(
    deepspeed: Any, settings: dict[str, Any], its_adamw: bool, model: nn.Module, *unused: object
) -> Any:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "steps_per_print": 2**60,
        "gradient_clipping": 0,
        "zero_optimization": {"reduce_bucket_size": 2**25, **settings},
    }
    optimizer = None
    if its_adamw:
        config["optimizer"] = _ITS_ADAMW
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **sharders.ADAMW)
    with setting_up():
        engine = _Engine(deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0])
    return engine, engine


def main() -> None:
    with deepspeed_job() as (deepspeed, plan):
        for workload in plan.cases:
            case = Case(workload, torch.device("cpu"))
            ours = {"alone": sharders.alone, "level 2": sharders.level_2}
            contenders = [case.enter(name, "", sharder, None) for name, sharder in ours.items()]
            peers = (
                case.enter("DeepSpeed", words + more, partial(_zero, deepspeed, zero, its), None)
                for words, zero in _SETTINGS.items()
                for more, its in (("", False), (", its own AdamW", True))
            )
            compete(workload, [*contenders, best_of(peers, plan)], plan)
            gc.collect()


if __name__ == "__main__":
    main()
