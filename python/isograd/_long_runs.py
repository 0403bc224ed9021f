"""Two questions for a training loop to ask after a step.

Once a rank has run out of batches and is in `join`, they make no call on the others, and have
nothing to report until the block has ended.
"""

import weakref

import torch.distributed as dist

from isograd import _C, _join
from isograd._groups import GroupLike, comm_of, group_or_default

#: The default groups that an `ElasticTrainer` has made, with its engine.
trainers: weakref.WeakKeyDictionary[dist.ProcessGroup, weakref.ref[_C.ElasticEngine]] = (
    weakref.WeakKeyDictionary()
)


def should_stop(process_group: GroupLike | None = None) -> bool:
    """Collective. True on all ranks in the same call, once any has had SIGTERM or SIGUSR1.

    The first call installs the handlers, so that these signals no longer end the process. Under an
    `ElasticTrainer` the call is local, and tells of the signals up to the end of the last step.
    """
    trainer = trainers.get(group_or_default(process_group))
    if engine := trainer and trainer():
        return engine.should_stop()
    _join.refuse_before_step("should_stop")
    return _C.should_stop(comm_of(process_group))


def step_metrics(process_group: GroupLike | None = None) -> dict[str, float]:
    """Collective. Describes the steps that have ended since the last call, alike on all ranks.

    The keys are `steps`, `step_seconds`, `waiting_share`, `slowest_rank` and `bytes_sent`. The
    process's first step is left out, as start-up. With no steps, all values are zero.
    """
    _join.refuse_before_step("step_metrics")
    return _C.step_metrics(comm_of(process_group))
