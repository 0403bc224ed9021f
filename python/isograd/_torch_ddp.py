"""The parts of torch's DistributedDataParallel that need its reducer, and so are refused.

isograd's wrapper inherits them. Left alone, they would fail obscurely or do nothing.
"""

from collections.abc import Callable, Collection
from typing import NoReturn, TypeVar

from torch import nn

from isograd import _C

_Wrapper = TypeVar("_Wrapper", bound=type[nn.Module])

_PARTS_OF_FORWARD = (
    "_check_and_sync_module_buffers",
    "_clear_grad_buffer",
    "_lazy_init",
    "_post_forward",
    "_pre_forward",
    "_run_ddp_forward",
    "_sync_module_buffers",
)
_PARTS_OF_THE_REDUCER = (
    "_check_reducer_finalized",
    "_ddp_init_helper",
    "_default_broadcast_coalesced",
    "_delayed_all_reduce_hook",
    "_fire_reducer_autograd_hook",
    "_match_all_reduce_for_bwd_pass",
    "_match_unused_params_allreduce",
    "_module_wait_for_copy_hook",
    "_register_accum_grad_hook",
    "_register_delay_all_reduce_hook",
    "_remove_autograd_hooks",
    "_root_copy_hook",
    "_set_ddp_runtime_logging_sample_rate",
    "_set_sparse_metadata",
    "_setup_in_backward_optimizers",
    "_sync_final_model",
)
#: The remedy for each refused method.
REFUSED = {
    **dict.fromkeys(_PARTS_OF_FORWARD, "Call or override forward instead."),
    **dict.fromkeys(_PARTS_OF_THE_REDUCER, "Leave it out, or use torch's class."),
    "_check_manual_backward_finalization_supported": (
        "Leave finalize_backward() out: gradients are complete when backward() returns."
    ),
    "_register_buffer_comm_hook": (
        "Pass broadcast_buffers=False, and exchange the buffers in a forward hook of the module."
    ),
    "_register_builtin_comm_hook": "Give register_comm_hook one of torch's default_hooks.",
    "_update_process_group": "Wrap the module again with the new group.",
}


def refuse_internals(wrapper: _Wrapper) -> _Wrapper:
    """A class decorator that makes each method in `REFUSED` raise."""
    for name in REFUSED:
        setattr(wrapper, name, _refusal_of(name))
    return wrapper


def refuse_overrides(subclass: type, wrapper: type) -> None:
    """Refuses a subclass that overrides a method which the wrapper will never call."""
    for name, remedy in REFUSED.items():
        if getattr(subclass, name) is not getattr(wrapper, name):
            raise _C.UsageError(
                f"{subclass.__name__} overrides {name}, which isograd never calls. {remedy}"
            )


def refuse_optimizers_in_backward(module: nn.Module, ignored: Collection[str]) -> None:
    """Refuses parameters that were given to torch's `_apply_optimizer_in_backward`."""
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "_in_backward_optimizers") and name not in ignored:
            raise _C.UsageError(
                f"The parameter {name} has an optimizer in backward, which would step before the "
                "gradient is averaged. Call optimizer.step() after backward() instead."
            )


def _refusal_of(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise _C.UsageError(
            f"isograd's DistributedDataParallel does not support {name}, which belongs to torch's "
            f"reducer. {REFUSED[name]}"
        )

    return refuse
