"""An optimizer whose state and work are divided among ranks."""

import functools
import inspect
import pickle
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from isograd import _C, _dtensors, _join, _slice_guards, _torch_state_dict
from isograd._callers import called_by
from isograd._groups import GroupLike, comm_of, group_or_default
from isograd._local_optimizer import CustomLocalOptimizer, LocalOptimizer, Recipe, TrialOptimizer


class ShardedOptimizer(Optimizer, Joinable):
    """Runs `optimizer_class` on this rank's shard of the parameters, and all-gathers the result.

    isograd's sharding levels are ZeRO's stages. This class alone is level 1, and
    `ShardedDataParallel` adds levels 2 and 3.

    Construction, `add_param_group`, `step` and `clip_grad_norm` are collective, and all ranks must
    have the same settings. At level 1 the ranks' gradients must be equal, as a data-parallel
    wrapper makes them. Parameters of 16 bits are updated through float32 master weights.

    If `optimizer_class` has `train` and `eval`, so has this optimizer, and they are collective.
    """

    # With this flag, GradScaler leaves unscaling and skipping an overflow to `step`.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[Optimizer],
        process_group: GroupLike | None = None,
        **defaults: Any,
    ) -> None:
        if not (isinstance(optimizer_class, type) and issubclass(optimizer_class, Optimizer)):
            raise _C.UsageError(
                f"ShardedOptimizer needs a class like torch.optim.AdamW, not {optimizer_class!r}."
            )
        name = optimizer_class.__name__
        closure = inspect.signature(optimizer_class.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            _C.refuse_whole_model_optimizer(name)
        if defaults.get("differentiable"):
            raise _C.UsageError("ShardedOptimizer cannot be differentiated. Leave the option out.")

        self.process_group = group_or_default(process_group)
        self._impl: _C.ShardedOptimizerImpl | None = None
        self._consolidated: tuple[int, list[dict[str, Any]]] | None = None
        self._step_arguments: dict[str, Any] = {}
        self._local: LocalOptimizer | None = None
        self._shadow: _join.ShadowUpdates | None = None
        self._recipe = recipe = Recipe(optimizer_class, defaults)
        Optimizer.__init__(self, params, {})
        Joinable.__init__(self)
        self.defaults = recipe.fill_in(self.param_groups)

        outer = weakref.proxy(self)

        def make_local(groups: list[list[torch.Tensor]]) -> LocalOptimizer:
            if outer._impl is None:
                return TrialOptimizer(outer, groups)
            kind = LocalOptimizer if recipe.is_torchs_own else CustomLocalOptimizer
            local = outer._local = kind(outer, groups)
            return local

        comm = comm_of(self.process_group)
        self._impl = _C.ShardedOptimizerImpl(
            self, name, recipe.is_torchs_own, make_local, recipe.originals, comm
        )
        self._shard_new_groups()

    def _shard_new_groups(self) -> None:
        """Collective. Waits if a wrapper must first fill or replace parameters on any rank."""
        _slice_guards.check_optimizer(self)
        waits = any(each.is_meta or _dtensors.is_dtensor(each) for each in self._parameters())
        if not any(self._all_gather(waits)):
            self._ready_impl()

    def _all_gather(self, value: Any) -> list[Any]:
        """Collective. Each rank's `value`, or None in place of a false one, which costs less."""
        gathered = self._own_impl().all_gather_pickles(pickle.dumps(value) if value else b"")
        return [pickle.loads(each) if each else None for each in gathered]

    def _parameters(self) -> list[torch.Tensor]:
        """Each parameter once, in the order in which the C++ side lists their states."""
        return list(dict.fromkeys(p for group in self.param_groups for p in group["params"]))

    def _own_impl(self) -> _C.ShardedOptimizerImpl:
        assert self._impl is not None
        return self._impl

    def _ready_impl(self) -> _C.ShardedOptimizerImpl:
        """The C++ side, brought up to date with the current parameter groups and settings."""
        self._own_impl().follow_groups()
        if isinstance(self._local, CustomLocalOptimizer) and self._local.has_new_groups:
            self._local.share_writes()
        return self._own_impl()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective."""
        given = dict(param_group) if isinstance(param_group, dict) else {}
        super().add_param_group(param_group)
        self._recipe.add_group(given, param_group)
        if self._impl is not None:
            try:
                self._shard_new_groups()
            except BaseException:
                self.param_groups.pop()
                self._recipe.groups.pop()
                raise

    if not TYPE_CHECKING:  # A type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            """Has `train` and `eval` only if the class does, because frameworks look for them."""
            recipe = vars(self).get("_recipe")
            if recipe is None or not hasattr(recipe.optimizer_class, name):
                raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
            if name not in ("train", "eval"):
                raise AttributeError(
                    f"ShardedOptimizer does not offer {recipe.name}.{name}, which would see only "
                    f"one rank's parameters. To use it, do not shard {recipe.name}."
                )
            return functools.partial(self._switch_mode, name)

    @_disable_dynamo
    def _switch_mode(self, mode: str) -> None:
        """Collective. Calls the local optimizer's `train` or `eval`, which may edit the weights."""
        impl = self._ready_impl()
        local = self._local
        assert isinstance(local, CustomLocalOptimizer)
        # The Trainer calls `train` before each batch, and a switch all-gathers the weights.
        if local.mode != mode:
            self._consolidated = None
            impl.edit_slices(functools.partial(local.switch_mode, mode))
            local.share_writes()

    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        """Collective. Every rank has the new weights when it returns, unless they are sharded.

        Other arguments go to the `step` of an optimizer that is not SGD, Adam or AdamW.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update(kwargs)
        return loss

    @_disable_dynamo
    def _update(self, arguments: dict[str, Any]) -> None:
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        scale, overflow = 1.0 if scale is None else float(scale), bool(overflow)
        if self._shadow is not None:
            self._shadow.announce("step", scale, overflow, _join.try_to_pickle(arguments))
        if not self._recipe.is_torchs_own:
            self._ready_impl()
        self._step_arguments = arguments
        self._consolidated = None
        self._own_impl().step(scale, overflow)
        if isinstance(self._local, CustomLocalOptimizer):
            self._local.share_writes()

    def clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Collective. Scales this optimizer's gradients to a joint norm of at most `max_norm`.

        Returns the norm that they had, which is the same on all ranks.
        """
        if self._shadow is not None:
            self._shadow.announce("clip", float(max_norm), float(norm_type))
        norm = self._own_impl().gradient_norm(float(norm_type), None)
        self._own_impl().clip(norm, float(max_norm))
        return norm

    @property
    def state(self) -> Any:
        """Empty, because the state is spread over the ranks."""
        if called_by(_torch_state_dict.MODULE, _torch_state_dict.DEPTH):
            return _torch_state_dict.StateNames(self)
        return vars(self)["state"]

    @state.setter
    def state(self, value: Any) -> None:
        vars(self)["state"] = value

    def consolidate_state_dict(self, to: int | None = 0) -> None:
        """Collective. Gathers the state for `state_dict` on rank `to`, or with None on all."""
        impl = self._own_impl()
        states = impl.gather_states(to)
        receives = to in (None, self.process_group.rank())
        self._consolidated = (impl.revision, states) if receives else None

    def state_dict(self) -> dict[str, Any]:
        """Local. The whole state, on the CPU, in the form that `optimizer_class` itself loads.

        With several ranks, it needs a `consolidate_state_dict` since the last step. torch's
        `get_state_dict`, which is collective, does not.
        """
        impl = self._ready_impl()
        for_torch = called_by(_torch_state_dict.MODULE, _torch_state_dict.DEPTH)
        if self.process_group.size() == 1 or for_torch:
            self.consolidate_state_dict(to=None)
        if self._consolidated is None or self._consolidated[0] != impl.revision:
            raise _C.UsageError(
                "This rank has only a share of the optimizer's state. Use isograd.save, or call "
                "consolidate_state_dict on all ranks first, for this one and after the last step."
            )
        packed = super().state_dict()
        indices = dict.fromkeys(i for group in packed["param_groups"] for i in group["params"])
        states = self._consolidated[1]
        if for_torch:
            self._consolidated = None  # torch loads into these tensors.
        if for_torch and not any(states):
            first_state = functools.partial(_torch_state_dict.first_state, self)
            states = [first_state(p) if p.requires_grad else {} for p in self._parameters()]
        by_index = zip(indices, states, strict=True)
        packed["state"] = {index: dict(state) for index, state in by_index if state}
        return _slice_guards.with_whole_states(self, packed)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Local. Loads the state of an ordinary or a sharded optimizer. Call it on every rank."""
        groups = state_dict["param_groups"]
        sizes = [[len(group["params"]) for group in each] for each in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise _C.UsageError(
                f"The state has groups of {sizes[0]} parameters, but the optimizer of {sizes[1]}."
            )
        indices = dict.fromkeys(index for group in groups for index in group["params"])
        state_dict = _slice_guards.with_own_states(self, state_dict)
        self._ready_impl().set_states([state_dict["state"].get(i, {}) for i in indices])
        groups = [self.defaults | group for group in groups]
        super().load_state_dict({"state": {}, "param_groups": groups})

    def __getstate__(self) -> NoReturn:
        raise _C.UsageError(
            "A ShardedOptimizer cannot be copied or pickled, because no rank has all of its state. "
            "Use isograd.save, or consolidate_state_dict and state_dict."
        )

    def join_hook(self, **kwargs: Any) -> JoinHook:
        self._shadow = _join.ShadowUpdates(self)
        return self._shadow

    @property
    def join_device(self) -> torch.device:
        return self._parameters()[0].device

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        return self.process_group
