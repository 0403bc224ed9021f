"""Clips the gradients of a model, however it is spread over ranks."""

from collections.abc import Iterable

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel

from isograd import _C, _join
from isograd._dtensors import PlainViews
from isograd._pipeline import Pipeline


@_disable_dynamo
def clip_grad_norm(model: nn.Module, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Collective. Scales all gradients of `model` so that their joint norm is at most `max_norm`.

    Returns the norm that they had, which is the same on all ranks. `model` may be a plain module,
    a wrapper at any level of sharding, a module inside one, or a pipeline. Only sharded gradients,
    tensor parallelism and pipelines need communication.
    """
    if not isinstance(model, nn.Module):
        raise _C.UsageError(
            f"clip_grad_norm takes the model itself, but got a {type(model).__name__}."
        )
    if isinstance(model, Pipeline):
        return model.clip_grad_norm(max_norm, norm_type)
    _refuse_ignored_gradients(model)
    views = PlainViews(model.named_parameters())
    return clip_parameters(map(views.with_gradient, model.parameters()), max_norm, norm_type)


def clip_parameters(
    chosen: Iterable[torch.Tensor], max_norm: float, norm_type: float
) -> torch.Tensor:
    """Collective. As torch's `clip_grad_norm_`, for gradients that may be sharded."""
    parameters = [chosen] if isinstance(chosen, torch.Tensor) else list(dict.fromkeys(chosen))
    _join.announce_for(parameters, "measure", float(norm_type))
    norm = _C.model_gradient_norm(parameters, float(norm_type))
    _join.announce_for(parameters, "scale", norm, float(max_norm))
    _C.clip_gradients(parameters, norm, float(max_norm))
    return norm


def _refuse_ignored_gradients(model: nn.Module) -> None:
    """A gradient that no wrapper averages would give each rank another norm."""
    for wrapper in model.modules():
        if isinstance(wrapper, DistributedDataParallel) and wrapper.parameters_to_ignore:
            for name, parameter in wrapper.module.named_parameters():
                if name in wrapper.parameters_to_ignore and parameter.requires_grad:
                    raise _C.UsageError(
                        f"The wrapper ignores {name}, so the ranks may have different gradients "
                        "for it. Clip a module that does not contain it, or freeze it."
                    )
