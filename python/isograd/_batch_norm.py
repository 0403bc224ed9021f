"""Batch normalisation over all ranks' samples."""

import torch
import torch.distributed as dist
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules.batchnorm import _BatchNorm

from isograd import _C
from isograd._groups import GroupLike, comm_of


class SyncBatchNorm(nn.SyncBatchNorm):
    """torch's SyncBatchNorm, but for any device, including the CPU.

    In training, `forward` and its backward are collective over `process_group`. Ranks may have
    different numbers of samples, or none. In evaluation nothing is sent.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not (self.training and dist.is_initialized()):
            return _BatchNorm.forward(self, input)
        return self._normalise(input)

    @_disable_dynamo
    def _normalise(self, input: torch.Tensor) -> torch.Tensor:
        running = [self.running_mean, self.running_var, self.num_batches_tracked]
        state = [self.weight, self.bias, *(running if self.track_running_stats else [None] * 3)]
        comm = comm_of(self.process_group)
        return _C.train_batch_norm(comm, input, state, self.momentum, self.eps)

    @classmethod
    def convert_sync_batchnorm(
        cls, module: nn.Module, process_group: GroupLike | None = None
    ) -> nn.Module:
        """Replaces each BatchNorm layer in `module` with one of this class, keeping its tensors."""
        converted: nn.Module = super().convert_sync_batchnorm(module, process_group)  # type: ignore[no-untyped-call]
        for layer in converted.modules():
            # torch's method makes new layers, but always of its own class.
            if type(layer) is nn.SyncBatchNorm:
                layer.__class__ = cls
        return converted
