"""Distributed training that gives the gradients of a single process."""

import importlib as _importlib
import pathlib as _pathlib
import typing as _typing

import _isograd_build
import _isograd_loader

# Under another torch, loading the extension would fail on a symbol or crash later.
_isograd_loader.find_torch()

# The extension needs torch's libraries, wherever they are installed.
import torch as _torch  # noqa: F401

from isograd import _backend, dist_autograd, fairscale, rpc
from isograd._batch_norm import SyncBatchNorm
from isograd._C import Error, MismatchError, PeerError, StepAbortedError, TimeoutError, UsageError
from isograd._checkpoint import (
    CheckpointManager,
    SaveHandle,
    load,
    load_rank_states,
    save,
    save_async,
)
from isograd._clipping import clip_grad_norm
from isograd._data_parallel import DistributedDataParallel
from isograd._distributed_optimizer import DistributedOptimizer
from isograd._elastic import ElasticTrainer
from isograd._init import init
from isograd._long_runs import should_stop, step_metrics
from isograd._packing import Whole
from isograd._pipeline import Pipeline
from isograd._sampler import DistributedSampler
from isograd._sharded_data_parallel import ShardedDataParallel
from isograd._sharded_optimizer import ShardedOptimizer
from isograd._tensor_parallel import tensor_parallel, vocab_parallel_cross_entropy
from isograd._verification import Difference, Verification, verify

_backend.register()

__version__ = _isograd_build.VERSION

#: For CMAKE_PREFIX_PATH, so that `find_package(isograd)` finds the C++ library of this package.
cmake_prefix_path = str(_pathlib.Path(__file__).parent / "lib/cmake")


if _typing.TYPE_CHECKING:
    from isograd import accelerate as accelerate
    from isograd import huggingface as huggingface
    from isograd import lightning as lightning
else:

    def __getattr__(name: str) -> object:
        """Imports a framework's module at its first use, since the frameworks are optional."""
        if name not in ("accelerate", "huggingface", "lightning"):
            raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
        return _importlib.import_module(f"{__name__}.{name}")


__all__ = [
    "CheckpointManager",
    "Difference",
    "DistributedDataParallel",
    "DistributedOptimizer",
    "DistributedSampler",
    "ElasticTrainer",
    "Error",
    "MismatchError",
    "PeerError",
    "Pipeline",
    "SaveHandle",
    "ShardedDataParallel",
    "ShardedOptimizer",
    "StepAbortedError",
    "SyncBatchNorm",
    "TimeoutError",
    "UsageError",
    "Verification",
    "Whole",
    "clip_grad_norm",
    "cmake_prefix_path",
    "dist_autograd",
    "fairscale",
    "init",
    "load",
    "load_rank_states",
    "rpc",
    "save",
    "save_async",
    "should_stop",
    "step_metrics",
    "tensor_parallel",
    "verify",
    "vocab_parallel_cross_entropy",
]
