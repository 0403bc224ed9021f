"""Gives a model on the meta device its values, and shards each unit once it has them.

A unit is a module in `shard_parameters`. A tensor gets rank 0's values if that rank has built it
for real. Otherwise it is read from the files of `from_pretrained`, or its module's initialiser
writes it, or later a checkpoint.
"""

import contextlib
import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from isograd import _C, _pretrained
from isograd._sharded_optimizer import ShardedOptimizer
from isograd._stored import StoredParameter, give_memory
from isograd._unwritten import Guard, Slot, is_unwritten, mark, refusal

Initializer = Callable[[nn.Module], object]


def materialize(
    model: nn.Module,
    units: Mapping[nn.Module, list[str]],
    device: torch.device,
    initialize: Initializer | None,
    optimizers: Sequence[ShardedOptimizer],
) -> None:
    """Collective. Visits children before their parents, the order in which constructors end."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        return  # The wrapper refuses it.
    slots = {module: _slots_of(module, path) for path, module in model.named_modules()}
    every_slot = [slot for own in slots.values() for slot in own]
    received = _real_on_rank_0_only(model, every_slot, optimizers[0])
    has_read = _pretrained.fill_shards(
        model,
        units,
        device,
        optimizers[0],
        received={slot.tensor for slot in received},
        has_initializer=initialize is not None,
    )
    if received or any(slot.tensor.is_meta for slot in every_slot):
        builder = _Builder(model, slots, received, units, device, initialize, optimizers)
        model.apply(builder.visit)
        builder.finish()
    elif not has_read:
        return
    for optimizer in optimizers:
        optimizer._ready_impl()


def _slots_of(module: nn.Module, path: str) -> list[Slot]:
    tensors = [*module._parameters.items(), *module._buffers.items()]
    names = [name for name, tensor in tensors if tensor is not None]
    return [Slot(module, name, f"{path}.{name}".removeprefix(".")) for name in names]


def _real_on_rank_0_only(
    model: nn.Module, slots: list[Slot], optimizer: ShardedOptimizer
) -> set[Slot]:
    """Collective. The slots that are real on rank 0, and on the meta device on some other rank."""
    ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    own = {slot.name for slot in slots if slot.tensor.is_meta and slot.name not in ignored}
    first, *others = (names or set() for names in optimizer._all_gather(own))
    for rank, names in enumerate(others, 1):
        if lost := first - names:
            raise _C.UsageError(
                f"'{min(lost)}' is on the meta device on rank 0 of the group, but not on rank "
                f"{rank}. All ranks get rank 0's values, so build the real model on rank 0."
            )
    wanted = set().union(*others) - first
    received = [slot for slot in slots if slot.name in wanted]
    if wanted:
        _check_same_tensors(received, optimizer)
    return set(received)


def _check_same_tensors(slots: list[Slot], optimizer: ShardedOptimizer) -> None:
    """Collective. The broadcasts come before the wrapper's comparison of the models."""
    first_names: dict[Tensor, str] = {}
    own = []
    for slot in slots:
        first = first_names.setdefault(slot.tensor, slot.name)
        tie = "" if first == slot.name else f", tied to '{first}'"
        own.append(f"'{slot.name}' as {slot.tensor.dtype} {list(slot.tensor.shape)}{tie}")
    expected, *others = (lines or [] for lines in optimizer._all_gather(own))
    for rank, lines in enumerate(others, 1):
        for wanted, found in itertools.zip_longest(expected, lines, fillvalue="nothing"):
            if wanted != found:
                raise _C.UsageError(
                    f"Rank 0 of the group has {wanted}, but rank {rank} has {found}. Build and tie "
                    "the model on the meta device as on rank 0."
                )


class _Builder:
    def __init__(
        self,
        model: nn.Module,
        slots: dict[nn.Module, list[Slot]],
        received: set[Slot],
        units: Collection[nn.Module],
        device: torch.device,
        initialize: Initializer | None,
        optimizers: Sequence[ShardedOptimizer],
    ) -> None:
        self._model, self._slots, self._received, self._units = model, slots, received, units
        self._device, self._initialize, self._optimizer = device, initialize, optimizers[0]
        self._paths = {module: path for path, module in model.named_modules()}
        self._trained = {p for each in optimizers for p in each._parameters()}
        uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
        self._tied = {parameter for parameter, count in uses.items() if count > 1}
        # Sharding a unit broadcasts these.
        self._sharded_early = {p for unit in units for p in unit.parameters()} - self._tied
        self._in_transformer = {
            part for each in slots if isinstance(each, nn.Transformer) for part in each.modules()
        }
        self._visited: set[nn.Module] = set()
        # The tensors that have been given memory.
        self._placed: set[Tensor] = set()
        # The first slot of each tied parameter.
        self._first_use: dict[Tensor, Slot] = {}
        # The slots for an initialiser to write. One is taken out when it has been checked.
        self._open = {s for own in slots.values() for s in own if s.tensor.is_meta} - received
        self._unwritten: dict[nn.Module, list[Slot]] = {}
        for module, own in slots.items():
            if initialize is None and _reset_of(module) is None and self._open.intersection(own):
                raise _C.UsageError(
                    f"{self._paths[module] or 'The model'} ({type(module).__name__}) has tensors "
                    "on the meta device and no reset_parameters. Pass an `initialize` function."
                )

    def visit(self, module: nn.Module) -> None:
        if module in self._visited:
            return
        self._visited.add(module)
        with torch.no_grad():
            self._fill(module)
        if module in self._units:
            self._find_unwritten(module)
            # A tied parameter may yet be initialised through another module.
            tied = {
                name for name, parameter in module.named_parameters() if parameter in self._tied
            }
            _C.shard_weights(module, tied, self._paths[module], self._optimizer._own_impl())

    def _fill(self, module: nn.Module) -> None:
        own = self._slots[module]
        finished = [
            slot
            for slot in own
            if slot in self._received
            or (slot.tensor in self._placed and not is_unwritten(slot.tensor))
        ]
        for slot in own:
            tensor = slot.tensor
            if tensor not in self._placed and (tensor.is_meta or slot in self._received):
                self._placed.add(tensor)
                _give_memory(tensor, self._device)
                if slot in self._received and tensor not in self._sharded_early:
                    values = tensor.detach().contiguous()
                    dist.broadcast(values, group=self._optimizer.process_group, group_src=0)
                    tensor.copy_(values)
        if not self._open.intersection(own):
            return
        self._warn_of_unclear_ties(own)
        trained = {slot: slot.tensor for slot in own if slot.tensor in self._trained}
        with _protected(finished):
            self._run_initializer(module)
        for slot, parameter in trained.items():
            if slot.tensor is not parameter:
                raise _C.UsageError(
                    f"The initialiser has replaced '{slot.name}', but the optimizer has the former "
                    "parameter. Write to the parameter in place, as with `copy_`."
                )

    def _warn_of_unclear_ties(self, slots: list[Slot]) -> None:
        """The meta device does not show which module's weight a constructor has kept."""
        for slot in slots if self._initialize is None else ():
            if slot.tensor in self._tied and slot in self._open:
                first = self._first_use.setdefault(slot.tensor, slot)
                if type(first.module) is not type(slot.module):
                    warnings.warn(
                        f"'{slot.name}' is tied to '{first.name}', and starts with the values of "
                        f"that {type(first.module).__name__}. To choose, pass `initialize`.",
                        stacklevel=1,
                    )

    def _run_initializer(self, module: nn.Module) -> None:
        if self._initialize is not None:
            self._initialize(module)
            return
        _reset_of(module)()  # type: ignore[misc]
        # nn.Transformer does this to all its layers at the end, when they may be sharded already.
        if module in self._in_transformer:
            for parameter in module.parameters(recurse=False):
                if parameter.dim() > 1:
                    nn.init.xavier_uniform_(parameter)

    def _find_unwritten(self, part: nn.Module) -> None:
        """Checks the slots in `part` that no inner unit has."""
        slots = [s for each in part.modules() for s in self._slots.get(each, ()) if s in self._open]
        self._open.difference_update(slots)
        if unwritten := [slot for slot in slots if is_unwritten(slot.tensor)]:
            self._unwritten[part] = unwritten

    def finish(self) -> None:
        for module, path in self._paths.items():
            _warn_of_meta_attributes(module, path)
        self._find_unwritten(self._model)
        for part, slots in self._unwritten.items():
            Guard(part, slots)
        unsaved = [
            slot
            for slots in self._unwritten.values()
            for slot in slots
            if slot.attribute in slot.module._non_persistent_buffers_set
            and is_unwritten(slot.tensor)
        ]
        # With an `initialize` that does nothing, the user may mean to write them afterwards.
        if unsaved and self._initialize is None:
            raise refusal(
                unsaved,
                "No checkpoint holds a non-persistent buffer. Write it in reset_parameters or "
                "`initialize`, or make it on a real device.",
            )


@contextlib.contextmanager
def _protected(slots: list[Slot]) -> Iterator[None]:
    """Lets an initialiser write to copies, so that it draws the random numbers that it would."""
    originals = [slot.tensor for slot in slots]
    for slot, original in zip(slots, originals, strict=True):
        copy = original.detach().clone()
        if isinstance(original, nn.Parameter):
            copy = nn.Parameter(copy, original.requires_grad)
        vars(copy).update(vars(original))
        slot.table[slot.attribute] = copy
    try:
        yield
    finally:
        for slot, original in zip(slots, originals, strict=True):
            slot.table[slot.attribute] = original


def _reset_of(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))


def _give_memory(tensor: Tensor, device: torch.device) -> None:
    """Moves a tensor to `device` in place. One from the meta device is marked as unwritten."""
    if not tensor.is_meta:
        tensor.data = tensor.data.to(device)
        return
    if isinstance(tensor, StoredParameter):
        tensor.forget()
    give_memory(tensor, mark(torch.empty_like(tensor, device=device)))


def _warn_of_meta_attributes(module: nn.Module, path: str) -> None:
    # A hook may compute the attribute for each call, as that of `weight_norm` does.
    if module._forward_pre_hooks:
        return
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and value.is_meta:
            warnings.warn(
                f"'{f'{path}.{name}'.removeprefix('.')}' stays on the meta device, because it is "
                "neither a parameter nor a buffer. Make it on a real device.",
                stacklevel=1,
            )
