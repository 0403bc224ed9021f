"""The instance of the user's optimizer class that updates one rank's slices of the parameters.

The user holds the outer optimizer, a `ShardedOptimizer`. src/sharding/local_optimizer.h describes
what the C++ side asks of the local one.
"""

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from isograd import _C
from isograd._group_settings import (
    Group,
    Marker,
    changes_in,
    copied,
    frozen,
    is_number,
    settings_of,
    thawed,
)

if TYPE_CHECKING:
    from isograd._sharded_optimizer import ShardedOptimizer


@dataclass
class _GroupSettings:
    given: Group
    # With the defaults, and before any scheduler has changed them.
    initial: Group


class Recipe:
    """What the user would have passed to `optimizer_class` in one process."""

    def __init__(self, optimizer_class: type[Optimizer], arguments: dict[str, Any]) -> None:
        self.optimizer_class = optimizer_class
        self.name = optimizer_class.__name__
        self.is_torchs_own = optimizer_class is getattr(torch.optim, self.name, None)
        self.arguments = arguments
        self.groups: list[_GroupSettings] = []
        # The parameter that each slice stands for. The C++ side fills it, unless `is_torchs_own`.
        self.originals: dict[Tensor, Tensor] = {}
        # By step and name, the values that the first group has had in the trials.
        self.trial_values: dict[tuple[int, str], set[str]] = {}

    def is_scratch(self, name: str) -> bool:
        """Whether a setting differed between the trials, in which the update did not."""
        return any(key[1] == name and len(seen) > 1 for key, seen in self.trial_values.items())

    def add_group(self, given: Group, initial: Group) -> None:
        self.groups.append(_GroupSettings(settings_of(given), settings_of(initial)))

    def fill_in(self, groups: list[Group]) -> dict[str, Any]:
        """Completes the outer `groups` as the class would, and returns the class's defaults.

        A throwaway instance does that, and checks the arguments.
        """
        samples = [[nn.Parameter(torch.zeros(2, 2)) for _ in g["params"][:1]] for g in groups]
        given = [self.sample_group(i, groups[i], each) for i, each in enumerate(samples)]
        instance = self.optimizer_class(given, **self.arguments)
        self.check_groups(instance, len(groups))
        if not self.is_torchs_own and any(_has_any_hook(p) for each in samples for p in each):
            raise self.hook_refusal()
        for group, made, kept in zip(groups, instance.param_groups, self.groups, strict=True):
            kept.initial = settings_of(made)
            group.update(kept.initial)
        return instance.defaults

    def sample_group(self, index: int, outer: Group, samples: Sequence[Tensor]) -> Group:
        """A group of throwaway tensors, which have the attributes of its first parameter."""
        for sample in samples if outer["params"] else ():
            vars(sample).update(vars(outer["params"][0]))
        group = self.groups[index].given | {"params": samples}
        if "param_names" in outer:
            group["param_names"] = outer["param_names"][:1] * len(samples)
        return group

    def check_groups(self, instance: Optimizer, count: int) -> None:
        if len(instance.param_groups) != count:
            raise _C.UsageError(
                f"{self.name} makes {len(instance.param_groups)} parameter groups out of {count}, "
                "so it cannot be sharded. Pass the groups that it would make, or do not shard it."
            )

    def hook_refusal(self) -> _C.UsageError:
        return _C.UsageError(
            f"{self.name} registers hooks on its parameters, so it cannot be sharded: no backward "
            "pass reaches the slices that it gets. Register the hooks on the model's parameters "
            "yourself, or do not shard it."
        )


class LocalOptimizer:
    """For torch's own classes, which only read their settings. The C++ side keeps those current."""

    def __init__(self, outer: "ShardedOptimizer", groups: list[list[Tensor]]) -> None:
        self._outer = outer
        self._recipe = outer._recipe
        self._slices: list[list[Tensor]] = []
        given = [self._group(index, slices) for index, slices in enumerate(groups)]
        given = [group | copied(settings_of(group)) for group in given]
        self.optimizer = self._recipe.optimizer_class(given, **copied(self._recipe.arguments))
        self._recipe.check_groups(self.optimizer, len(groups))
        for slices in groups:
            self._adopt(slices)

    def _group(self, index: int, slices: list[Tensor]) -> Group:
        """What the class gets for the outer group with this index."""
        if index == len(self._recipe.groups):  # It was appended without add_param_group.
            self._recipe.add_group(*[self._outer.param_groups[index]] * 2)
        return self._recipe.groups[index].given | {"params": list(slices)}

    def _adopt(self, slices: list[Tensor]) -> None:
        """Called once the class has taken the next group."""
        group = self.optimizer.param_groups[len(self._slices)]
        # Groups share a default that is a tensor, but each is set by itself.
        group.update(copied(settings_of(group)))
        self._slices.append(slices)

    def add_group(self, slices: list[Tensor]) -> None:
        group = self._group(len(self._slices), slices)
        self.optimizer.add_param_group(group | copied(settings_of(group)))
        self._recipe.check_groups(self.optimizer, len(self._slices) + 1)
        self._adopt(slices)

    def step(self) -> None:
        self.optimizer.step(**self._outer._step_arguments)

    def positions(self) -> list[int | None]:
        """Where the optimizer lists each slice, or None if it has left the slice out."""
        listed = [p for group in self.optimizer.param_groups for p in group["params"]]
        slices = [each for group in self._slices for each in group]
        places = {parameter: place for place, parameter in enumerate(listed)}
        if places.keys() <= set(slices):
            return [places.get(each) for each in slices]
        return list(range(len(slices)))  # It updates copies of its own.

    def after_load(self) -> None:
        """Called when its state has been replaced."""


class TrialOptimizer(LocalOptimizer):
    """Runs on throwaway tensors, to find out whether the class couples its parameters."""

    def __init__(self, outer: "ShardedOptimizer", groups: list[list[Tensor]]) -> None:
        super().__init__(outer, groups)
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        self._steps = 0

    def step(self) -> None:
        super().step()
        self._steps += 1
        for name, value in settings_of(self.optimizer.param_groups[0]).items():
            seen = self._recipe.trial_values.setdefault((self._steps, name), set())
            seen.add(repr(frozen(value)))

    def _group(self, index: int, slices: list[Tensor]) -> Group:
        return self._recipe.sample_group(index, self._outer.param_groups[index], list(slices))


class CustomLocalOptimizer(LocalOptimizer):
    """For any other class, which may read its parameters' attributes and write to its groups.

    Before each call the groups get the outer optimizer's settings. Afterwards `share_writes`
    carries what the call has written back to the outer optimizer, on all ranks.
    """

    def __init__(self, outer: "ShardedOptimizer", groups: list[list[Tensor]]) -> None:
        # The last call of `train` or `eval`, if its effect still holds.
        self.mode: str | None = None
        self.has_new_groups = False
        # By group: the outer settings when they were last passed in.
        self._passed: list[Group] = []
        # By group and name: what has been written and not yet shared.
        self._writes: dict[tuple[int, str], Any] = {}
        # The groups in which this rank had parameters to work on while it wrote.
        self._busy: set[int] = set()
        self._failure: Exception | None = None
        # The entries that differ between ranks, so that each rank keeps its own.
        self._unshared: set[tuple[int, str]] = set()
        super().__init__(outer, groups)

    def _group(self, index: int, slices: list[Tensor]) -> Group:
        group, outer = super()._group(index, slices), self._outer.param_groups[index]
        originals = [self._recipe.originals[each] for each in slices]
        for each, original in zip(slices, originals, strict=True):
            _imitate(each, original)
        if "param_names" in outer:
            names = dict(zip(outer["params"][::-1], outer["param_names"][::-1], strict=True))
            group["param_names"] = [names[original] for original in originals]
        return group

    def _adopt(self, slices: list[Tensor]) -> None:
        if any(map(_has_tensor_hook, slices)):
            raise self._recipe.hook_refusal()
        index = len(self._slices)
        made, kept = settings_of(self.optimizer.param_groups[index]), self._recipe.groups[index]
        outer = self._outer.param_groups[index]
        for name, value in changes_in(made, self.optimizer.defaults | kept.given).items():
            # With a model on the meta device, a scheduler may have come first.
            if outer.get(name) is kept.initial.get(name):
                self._writes[index, name] = value
        if slices:
            self._busy.add(index)
        self._passed.append({})
        self.mode, self.has_new_groups = None, True
        super()._adopt(slices)

    def step(self) -> None:
        self._before_call()
        busy = {i for i, group in enumerate(self._slices) if any(p.grad is not None for p in group)}
        super().step()
        # Some classes go back to training by themselves.
        self.mode = None if self.mode == "eval" else self.mode
        self._after_call(busy)

    def switch_mode(self, mode: str) -> None:
        """Calls `train` or `eval`. `share_writes` raises any exception, where it is not fatal."""
        self._before_call()
        self.mode = mode
        try:
            getattr(self.optimizer, mode)()
        except Exception as failure:
            self._failure = failure
        self._after_call({index for index, slices in enumerate(self._slices) if slices})

    def after_load(self) -> None:
        self.mode = None

    def _before_call(self) -> None:
        for slices in self._slices:
            for each in slices:
                _imitate(each, self._recipe.originals[each])
        self._pass_settings_in()

    def _pass_settings_in(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            settings = self._shared_part(index, self._outer.param_groups[index])
            for name in self._shared_part(index, self._passed[index]).keys() - settings.keys():
                group.pop(name, None)
            group.update(copied(settings))
            self._passed[index] = settings

    def _shared_part(self, index: int, group: Group) -> Group:
        return {k: v for k, v in settings_of(group).items() if (index, k) not in self._unshared}

    def _after_call(self, busy: set[int]) -> None:
        self._busy = busy
        for index, group in enumerate(self.optimizer.param_groups):
            changes = changes_in(self._shared_part(index, group), self._passed[index])
            self._writes.update({(index, name): value for name, value in changes.items()})
        if any(_has_tensor_hook(each) for slices in self._slices for each in slices):
            self._failure = self._recipe.hook_refusal()

    def share_writes(self) -> None:
        """Collective. Gives every rank's outer optimizer what the local ones have written."""
        writes, busy, failure = self._writes, self._busy, self._failure
        self._writes, self._busy, self._failure, self.has_new_groups = {}, set(), None, False
        own = {key: frozen(value) for key, value in writes.items()}
        reports = self._outer._all_gather((own, busy, failure and str(failure)))
        for rank, (_, _, message) in enumerate(reports):
            if message is not None:
                self.mode = None
                raise failure or _C.UsageError(
                    f"{self._recipe.name} failed on rank {rank} of its group: {message}"
                )

        keys = dict.fromkeys(key for written, _, _ in reports for key in written)
        for key in keys:
            # What a rank writes about a group in which it has nothing to do may be meaningless.
            heard = [report for report in reports if key[0] in report[1]] or reports
            values = {repr(each[key]): each[key] for each, _, _ in heard if key in each}
            if len(values) > 1 or Marker.OPAQUE in values.values():
                self._keep_apart(key, list(values.values()), writes)
            elif values:
                self._write_to_outer(*key, *values.values())
        if keys:
            self._pass_settings_in()

    def _write_to_outer(self, index: int, name: str, value: Any) -> None:
        group = self._outer.param_groups[index]
        if value is Marker.DELETED:
            group.pop(name, None)
        else:
            group[name] = thawed(value)

    def _keep_apart(
        self, key: tuple[int, str], values: list[Any], writes: dict[tuple[int, str], Any]
    ) -> None:
        """Handles an entry for which the ranks have no common value."""
        index, name = key
        is_setting = name in self._outer.defaults or name in self._recipe.groups[index].given
        if is_setting and all(map(is_number, values)) and not self._recipe.is_scratch(name):
            raise _C.UsageError(
                f"{self._recipe.name} computes '{name}' of group {index} from several parameters, "
                f"so it cannot be sharded: one rank has {thawed(values[0])}, and another "
                f"{thawed(values[1])}. Use it as it is, with plain data parallel."
            )
        warnings.warn(
            f"{self._recipe.name} writes '{name}' to group {index}, and the ranks cannot share its "
            "value. Each rank keeps its own, which param_groups does not show and a checkpoint may "
            "not restore. If the update depends on other parameters through it, do not shard "
            f"{self._recipe.name}.",
            stacklevel=1,
        )
        self._unshared.add(key)
        if not is_setting:
            self._outer.param_groups[index].pop(name, None)
        if writes.get(key, Marker.DELETED) is not Marker.DELETED:
            self.optimizer.param_groups[index][name] = writes[key]


def _imitate(stand_in: Tensor, parameter: Tensor) -> None:
    """Gives a slice its parameter's attributes, and its class unless that changes operators."""
    stand_in.__dict__ = parameter.__dict__
    stand_in.requires_grad = parameter.requires_grad
    kind = type(parameter)
    if type(stand_in) is not kind and kind.__torch_function__ is nn.Parameter.__torch_function__:
        with contextlib.suppress(TypeError):  # It has slots.
            stand_in.__class__ = kind


def _has_tensor_hook(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _has_any_hook(sample: Tensor) -> bool:
    """Also looks at the gradient's accumulator, whose hooks show only when one is added."""
    if not sample.requires_grad or sample.is_inference():
        return False
    node = torch.autograd.graph.get_gradient_edge(sample).node
    handles = node.register_hook(lambda *_: None), node.register_prehook(lambda *_: None)
    return _has_tensor_hook(sample) or any(len(h.hooks_dict_ref() or ()) > 1 for h in handles)
