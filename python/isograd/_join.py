"""Lets a rank that has run out of batches go on working for the others, under torch's `Join`.

`Join` works in rounds. The running ranks notify it of each round, and a rank that has joined then
runs the main hook of each wrapper and optimizer. A round is usually one step. With sharded
parameters it is one exchange between the ranks, and only the last round of a step has an update.
"""

import functools
import gc
import pickle
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim.lr_scheduler import LRScheduler

from isograd import _C, _loss_scaling

if TYPE_CHECKING:
    from isograd._sharded_optimizer import ShardedOptimizer


class _Round:
    #: On a rank that has joined, the first hook of a round tells the others whether it has a step.
    has_step = True
    #: The optimizers' hooks of the newest `Join`.
    updates: ClassVar[list["ShadowUpdates"]] = []
    #: A wrapper of the newest `Join`, and how many steps the process had ended before that.
    start: tuple[weakref.ref[Joinable], int] | None = None


def refuse_before_step(call: str) -> None:
    """A rank learns only in a step that others have joined, and so will miss a collective call."""
    if _Round.start is None or _Round.start[1] != _C.steps_ended():
        return
    config = getattr(_Round.start[0](), "_join_config", None)
    if config is not None and config.enable and not config.throw_on_early_termination:
        raise _C.UsageError(
            f"Under join, call {call} only right after a step: a rank that has run out of batches "
            "would miss any other call."
        )


def try_to_pickle(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None


@_disable_dynamo
def notify(joinable: Joinable) -> None:
    Join.notify_join_context(joinable)


class ShadowSteps(JoinHook):
    """Takes part in the other ranks' gathers and reductions."""

    def __init__(self, wrapper: Joinable, reducer: _C.Reducer) -> None:
        self._wrapper, self._reducer = wrapper, reducer
        _Round.has_step = True
        _Round.start = weakref.ref(wrapper), _C.steps_ended()
        reducer.set_round_listener(functools.partial(_announce_round, weakref.ref(wrapper)))

    def main_hook(self) -> None:
        if _Round.has_step or self._wrapper._join_config.is_first_joinable:
            _Round.has_step = self._reducer.shadow()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._reducer.set_round_listener(None)
        Joinable.__init__(self._wrapper)
        self._reducer.end_join(is_last_joiner)


def _announce_round(reference: weakref.ref[Joinable]) -> None:
    wrapper = reference()
    # To throw in time, the wrapper notifies before each forward pass instead.
    if wrapper is not None and not wrapper._join_config.throw_on_early_termination:
        notify(wrapper)


class _Call(NamedTuple):
    """A call on a running rank's optimizer, with what a joined rank needs to repeat it."""

    #: The optimizer's place among those of the `Join`.
    optimizer: int
    name: str
    arguments: tuple[Any, ...]
    #: The numbers in each group, which a scheduler may have changed.
    settings: list[dict[str, Any]]
    #: Whether each parameter has a gradient, which may be zeros that `zero_grad` has left.
    has_gradient: list[bool]
    #: The parameters whose gradients are whole, and which the training loop may have edited.
    whole_gradients: list[int]


def announce_for(parameters: list[torch.Tensor], name: str, *arguments: Any) -> None:
    """Collective under `Join`. Has the joined ranks repeat a call on a model's `parameters`.

    Those ranks repeat it only on the parameters of their optimizers, since they update no others.
    """
    places = {
        parameter: (place, index)
        for place, hook in enumerate(_Round.updates)
        if hook.is_active()
        for index, parameter in enumerate(hook._optimizer._parameters())
    }
    if chosen := [places[parameter] for parameter in parameters if parameter in places]:
        # Otherwise the other ranks would unpickle a tensor on this rank's device.
        sent = [each.cpu() if isinstance(each, torch.Tensor) else each for each in arguments]
        _Round.updates[min(chosen)[0]].announce(name, chosen, *sent)


class ShadowUpdates(JoinHook):
    """Repeats the other ranks' unscaling, clipping and update on this rank's shards."""

    #: The hooks of all optimizers in the same `Join`, whose calls may come in any order.
    _team: list["ShadowUpdates"]

    def __init__(self, optimizer: "ShardedOptimizer") -> None:
        self._optimizer: ShardedOptimizer = weakref.proxy(optimizer)
        self._is_shadowing = False
        self._is_in_update = False
        self._has_stepped = False
        # `Join` makes all of its hooks, and then gives each optimizer a new configuration.
        self._reference, self._old_config = weakref.ref(optimizer), optimizer._join_config
        siblings = [each for each in _Round.updates if each._awaits_config()]
        _Round.updates = [*siblings, self]
        for each in _Round.updates:
            each._team = _Round.updates
        self._has_unscaled = False
        self._any_has_joined = False
        _Round.has_step = True
        _loss_scaling.listen(optimizer, lambda scale: self.announce("unscale", float(scale)))

    def _awaits_config(self) -> bool:
        return getattr(self._reference(), "_join_config", None) is self._old_config

    def is_active(self) -> bool:
        """Whether its `Join` has yet to end."""
        return getattr(self._reference(), "_shadow", None) is self

    def announce(self, name: str, *arguments: Any) -> None:
        """Collective, on a running rank. Comes before each call that the joined ranks repeat."""
        optimizer = self._optimizer
        if self._is_shadowing or not optimizer._join_config.enable:
            return
        if not self._is_in_update:
            notify(optimizer)
        self._is_in_update = name != "step"
        if not optimizer._join_config.throw_on_early_termination:
            gradients = [each.grad for each in optimizer._parameters()]
            has_gradient = [gradient is not None for gradient in gradients]
            whole = [index for index, gradient in enumerate(gradients) if _is_whole(gradient)]
            place, settings = self._team.index(self), _numbers_in_groups(optimizer)
            self._exchange(_Call(place, name, arguments, settings, has_gradient, whole))

    def _exchange(self, own: _Call | None) -> _Call:
        """Collective. Returns the call of the first running rank."""
        calls: list[_Call | None] = self._team[0]._optimizer._all_gather(own)
        source, call = next((rank, call) for rank, call in enumerate(calls) if call)
        target = self._team[call.optimizer]
        target._has_unscaled |= call.name == "unscale"
        if own is None:
            _match_gradients(target._optimizer._parameters(), call.has_gradient)
        if call.name == "step" and not all(calls):
            target._prepare_shadowed_step(call, source)
        return call

    def _prepare_shadowed_step(self, call: _Call, source: int) -> None:
        """Collective. Gives the joined ranks the whole gradients of rank `source`."""
        if call.arguments[-1] is None:
            raise _C.UsageError(
                "A rank has run out of batches, but the arguments of step cannot be pickled and "
                "sent to it. Give all ranks the same number of steps, with empty batches."
            )
        self._any_has_joined = True
        group, parameters = self._optimizer.process_group, self._optimizer._parameters()
        for parameter in (parameters[index] for index in call.whole_gradients):
            assert parameter.grad is not None
            dist.broadcast(parameter.grad, dist.get_global_rank(group, source), group)

    def main_hook(self) -> None:
        while _Round.has_step and not self._has_stepped:
            call = self._exchange(None)
            self._team[call.optimizer]._repeat(call)
        self._has_stepped = False

    def _repeat(self, call: _Call) -> None:
        optimizer = self._optimizer
        _set_numbers_in_groups(optimizer, call.settings)
        self._is_shadowing = True
        try:
            if call.name == "unscale":
                _loss_scaling.unscale(optimizer.param_groups, *call.arguments)
            elif call.name == "clip":
                optimizer.clip_grad_norm(*call.arguments)
            elif call.name in ("measure", "scale"):
                places, *arguments = call.arguments
                by_optimizer = [hook._optimizer._parameters() for hook in self._team]
                action = _C.model_gradient_norm if call.name == "measure" else _C.clip_gradients
                action([by_optimizer[place][index] for place, index in places], *arguments)
            else:
                self._step(*call.arguments)
        finally:
            self._is_shadowing = False

    def _step(self, scale: float, overflow: bool, keywords: bytes) -> None:
        # A GradScaler passes its findings as these attributes.
        attributes = vars(self._optimizer)
        attributes.update(grad_scale=scale, found_inf=overflow)
        try:
            self._optimizer.step(**pickle.loads(keywords))
        finally:
            del attributes["grad_scale"], attributes["found_inf"]
        self._has_stepped = True

    def post_hook(self, is_last_joiner: bool) -> None:
        Joinable.__init__(self._optimizer)
        self._optimizer._shadow = None
        if self._any_has_joined:
            self._catch_up(is_last_joiner)

    def _catch_up(self, ran_to_the_end: bool) -> None:
        """Collective. Gives a joined rank's schedulers and scaler the steps that they missed."""
        optimizer, companions = self._optimizer, self._companions()
        own = None
        if ran_to_the_end:
            # One that cannot be sent stays behind, which the comparison of settings will report.
            pickled = {name: try_to_pickle(each.state_dict()) for name, each in companions.items()}
            own = _numbers_in_groups(optimizer), {name: it for name, it in pickled.items() if it}
        settings, states = next(filter(None, optimizer._all_gather(own)))
        if not ran_to_the_end:
            _set_numbers_in_groups(optimizer, settings)
            for name in states.keys() & companions.keys():
                companions[name].load_state_dict(pickle.loads(states[name]))

    def _companions(self) -> dict[str, Any]:
        """The outermost schedulers and the scaler, by class, where that identifies them.

        torch keeps no list of an optimizer's schedulers, so they are found among all objects.
        """
        found = [each for each in gc.get_objects() if issubclass(type(each), _COMPANIONS)]
        nested = [child for each in found for child in getattr(each, "_schedulers", ())]
        found = [each for each in found if each not in nested and self._drives_optimizer(each)]
        counts = Counter(map(type, found))
        return {type(each).__qualname__: each for each in found if counts[type(each)] == 1}

    def _drives_optimizer(self, companion: LRScheduler | GradScaler) -> bool:
        if isinstance(companion, GradScaler):
            return self._has_unscaled and companion.is_enabled()
        return bool(getattr(companion, "optimizer", None) == self._optimizer)


_COMPANIONS = (LRScheduler, GradScaler)


def _match_gradients(parameters: list[torch.Tensor], has_gradient: list[bool]) -> None:
    for parameter, has_one in zip(parameters, has_gradient, strict=True):
        if has_one != (parameter.grad is not None):
            parameter.grad = parameter.new_zeros(parameter.shape) if has_one else None


def _is_whole(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and not gradient.is_sparse and not _C.is_sharded_gradient(gradient)


def _numbers_in_groups(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [
        {key: number for key, value in group.items() if (number := _as_number(value)) is not None}
        for group in optimizer.param_groups
    ]


def _as_number(value: object) -> Any:
    """A number or a tuple of numbers for a setting that is one, and otherwise None."""
    if isinstance(value, tuple):
        numbers = tuple(map(_as_number, value))
        return None if None in numbers else numbers
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else None
    return value if isinstance(value, int | float) else None


def _set_numbers_in_groups(optimizer: torch.optim.Optimizer, numbers: list[dict[str, Any]]) -> None:
    for group, settings in zip(optimizer.param_groups, numbers, strict=True):
        group.update({key: _set(group.get(key), number) for key, number in settings.items()})


def _set(old: Any, number: Any) -> Any:
    """`number` in the form of `old`."""
    if isinstance(old, tuple) and isinstance(number, tuple):
        return tuple(map(_set, old, number))
    return old.fill_(number) if isinstance(old, torch.Tensor) else number
