"""Gives a model from `huggingface.from_pretrained` the values that it has left in its files."""

import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from isograd import _C
from isograd._stored import Source, StoredParameter, give_memory

if TYPE_CHECKING:
    from isograd._sharded_optimizer import ShardedOptimizer

#: How many of each tensor's first elements the ranks compare.
_SAMPLE = 16

#: The name of each stored parameter, with a checksum of those elements.
Checksums = set[tuple[str, int]]


def is_unread(model: nn.Module) -> bool:
    """Whether some of the model's parameters still wait for their values from `from_pretrained`."""
    return any(isinstance(parameter, StoredParameter) for parameter in model.parameters())


def fill(model: nn.Module, device: torch.device, only: Iterable[Tensor] | None = None) -> None:
    """Local. Reads the model's stored parameters, and moves its other tensors, to `device`.

    With `only`, it does so just for those. It leaves alone a model that is not from
    `from_pretrained`.
    """
    if is_unread(model):
        chosen = None if only is None else set(only)
        tensors = {t: name for name, t in _tensors(model) if chosen is None or t in chosen}
        _refuse_new_meta_tensors(tensors, "Make it on the CPU")
        _read_whole(_sources(tensors), device)
        _move(tensors, device)


def fill_some(model: nn.Module, parts: Iterable[nn.Module]) -> None:
    """Local. Reads the stored parameters of some of the model's modules, to the CPU."""
    chosen = {parameter for part in parts for parameter in part.parameters()}
    tensors = {tensor: name for name, tensor in _tensors(model) if tensor in chosen}
    _read_whole(_sources(tensors), torch.device("cpu"))


def fill_shards(
    model: nn.Module,
    units: Mapping[nn.Module, list[str]],
    device: torch.device,
    optimizer: "ShardedOptimizer",
    *,
    received: Collection[Tensor],
    has_initializer: bool,
) -> bool:
    """Collective. As `fill`, but shards the units' parameters, and reads only this rank's ranges.

    It leaves out the `received` tensors, which rank 0 will send. Returns whether it read any.
    """
    tensors = {tensor: name for name, tensor in _tensors(model) if tensor not in received}
    sources: dict[StoredParameter, Source] = {}
    own: Checksums = set()
    impl = optimizer._own_impl()

    def check() -> None:
        sources.update(_sources(tensors))
        if sources and not has_initializer:
            _refuse_new_meta_tensors(tensors, "Make it on the CPU, or pass `initialize`")
        own.update(_checksums(tensors))

    _C.all_or_none(impl, "check the pretrained weights", check)
    first, *others = (each or set() for each in optimizer._all_gather(own))
    for rank, theirs in enumerate(others, 1):
        refuse_other_files(first, theirs, rank)
    if not sources:
        return False

    def read() -> None:
        for parameter in sources:
            parameter.forget()
            blank = torch.empty((), dtype=parameter.dtype, device=device)
            give_memory(parameter, blank.expand(parameter.shape))
        ignored = set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
        _C.shard_blank_weights(model, ignored, list(units.values()), list(sources), impl)
        for parameter, source in sources.items():
            source.read(*_C.local_range(parameter))
        _move((tensor for tensor in tensors if tensor not in sources), device)

    _C.all_or_none(impl, "read the pretrained weights", read)
    return True


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return itertools.chain(model.named_parameters(), model.named_buffers())


def _sources(tensors: Mapping[Tensor, str]) -> dict[StoredParameter, Source]:
    sources = {}
    for tensor, name in tensors.items():
        if isinstance(tensor, StoredParameter):
            source = tensor.unchanged_source()
            if source is None:
                raise _C.UsageError(
                    f"'{name}' was changed on the meta device, where from_pretrained leaves it "
                    "without values. Change it after the model is wrapped, under `gathered` if it "
                    "is sharded."
                )
            sources[tensor] = source
    return sources


def _refuse_new_meta_tensors(tensors: Mapping[Tensor, str], remedy: str) -> None:
    """Such a tensor may be a copy of stored weights, which no initialiser would reproduce."""
    for tensor, name in tensors.items():
        if tensor.is_meta and not isinstance(tensor, StoredParameter):
            raise _C.UsageError(
                f"'{name}' was made on the meta device after from_pretrained, so no file has its "
                f"values. {remedy}. What needs the model's weights, as DoRA does, needs a model "
                "from transformers' own from_pretrained."
            )


def _read_whole(sources: Mapping[StoredParameter, Source], device: torch.device) -> None:
    for parameter, source in sources.items():
        values = torch.empty(source.shape, dtype=parameter.dtype, device=device)
        parameter.data = source.read(0, values)


def _move(tensors: Iterable[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if tensor.is_cpu and device.type != "cpu":
            tensor.data = tensor.data.to(device)


def _checksums(tensors: Mapping[Tensor, str]) -> Checksums:
    def checksum(source: Source) -> int:
        return zlib.crc32(bytes(source.read_range(0, _SAMPLE).view(torch.uint8).tolist()))

    return {(tensors[each], checksum(source)) for each, source in _sources(tensors).items()}


def checksums_of(model: nn.Module) -> Checksums:
    return _checksums({tensor: name for name, tensor in _tensors(model)})


def refuse_other_files(of_rank_0: Checksums, of_rank: Checksums, rank: int) -> None:
    """Each rank reads its own part, so ranks with different files would make a mixed model."""
    if differing := of_rank_0 ^ of_rank:
        raise _C.UsageError(
            f"Ranks 0 and {rank} of the group do not have the same files for "
            f"'{min(differing)[0]}'. Call from_pretrained with the same model and revision on all "
            "ranks."
        )
