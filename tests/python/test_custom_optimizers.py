"""Optimizers that are not torch's own, and so may do anything with their groups and parameters."""

import warnings

import pytest
import torch
from torch import nn, optim

import isograd
from ranks import run_ranks
from sharded import ShardedTwins, Stack, every_level


class Descent(optim.Optimizer):
    """A subclass changes the `rate` of a parameter, or what happens `before` a group's update."""

    def __init__(self, params, lr=0.1, **settings):
        super().__init__(params, {"lr": lr, **settings})

    def before(self, group, used):
        pass

    def rate(self, group, parameter):
        return group["lr"]

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            used = [p for p in group["params"] if p.grad is not None]
            self.before(group, used)
            for p in used:
                p.sub_(self.rate(group, p) * p.grad)


class Averaging(Descent):
    """Like a schedule-free optimizer, it evaluates at other weights than it trains."""

    def __init__(self, params):
        super().__init__(params, k=0, training=False, total=torch.zeros(()), rates=[])

    def before(self, group, used):
        assert group["training"]
        if used:
            group["k"] += 1
            group["total"] = group["total"].clone().add_(group["lr"])
            group["rates"] = [*group["rates"], group["lr"]]
            group["boost"] = group.pop("once", 1)
        for p in used:
            self.state[p].setdefault("start", p.clone())

    def rate(self, group, parameter):
        return group["boost"] * (group["lr"] + group["total"]) / group["k"]

    def switch(self, training, weight):
        for group in self.param_groups:
            if group.get("stuck") and group["params"]:
                raise KeyError("stuck")
            for p in group["params"] if group["training"] != training else ():
                if "start" in self.state[p]:
                    p.data.lerp_(self.state[p]["start"], weight)
            group["training"] = training

    def train(self):
        self.switch(True, -1.0)

    def eval(self):
        self.switch(False, 0.5)


def one_group_each(module):
    return [{"params": [parameter]} for parameter in module.parameters()]


def settings(optimizer):
    return [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]


def on_both(twins, method):
    for optimizer in twins.optimizer, twins.plain:
        getattr(optimizer, method)()
    twins.compare()


@every_level
def test_modes_and_what_is_written_to_groups_reach_all_ranks_and_checkpoints(level, tmp_path):
    def run(rank):
        twins = ShardedTwins(level, lambda: Stack("ab"), Averaging, one_group_each)
        on_both(twins, "train")
        for optimizer in twins.optimizer, twins.plain:
            optimizer.param_groups[2]["once"] = 3
        twins.train(2)
        for mode in "train", "eval", "eval":
            on_both(twins, mode)
        assert settings(twins.optimizer) == settings(twins.plain)
        twins.optimizer.consolidate_state_dict(None)
        assert (
            twins.optimizer.state_dict()["param_groups"] == twins.plain.state_dict()["param_groups"]
        )

        isograd.save(tmp_path / "saved", twins.model, twins.optimizer)
        resumed = ShardedTwins(level, lambda: Stack("ab"), Averaging, one_group_each)
        resumed.reference, resumed.plain = twins.reference, twins.plain
        resumed.optimizer.train()
        isograd.load(tmp_path / "saved", resumed.model, resumed.optimizer)
        on_both(resumed, "train")
        resumed.train(1)
        assert settings(resumed.optimizer) == settings(resumed.plain)

        # Only the group's owner fails, and the job goes on.
        resumed.optimizer.param_groups[0]["stuck"] = True
        with pytest.raises((KeyError, isograd.UsageError), match="stuck"):
            resumed.optimizer.eval()
        with pytest.raises(AttributeError, match=r"does not offer Averaging\.switch"):
            resumed.optimizer.switch(True, 0)
        assert not hasattr(isograd.ShardedOptimizer(Stack("a").parameters(), Descent), "train")

    run_ranks(3, run)


def test_the_class_sees_the_users_groups_and_parameters(tmp_path):
    class Slow(nn.Parameter):
        factor = 0.5

    class Choosy(Descent):
        def __init__(self, groups):
            for group in groups:
                assert set(group) - {"param_names"} == {"params", "shape"}
                group["lr"] = 0.1 * group["shape"](1)
            super().__init__(groups, lr=0.0)

        def rate(self, group, p):
            names = dict(zip(group["params"], group["param_names"], strict=True))
            factor = getattr(p, "factor", 1) * (2 if names[p] == "bias" else 1)
            return group["shape"](group["lr"]) * factor

    def factory():
        module = Stack()
        module["a"].weight.factor = 3
        module["b"].weight = Slow(module["b"].weight.detach())
        return module

    def groups(module):
        return [{"params": m.named_parameters(), "shape": lambda x: x / 2} for m in module.values()]

    class Sorting(optim.RMSprop):
        def __init__(self, groups):
            for group in groups:
                group["params"] = sorted(group["params"], key=torch.numel)
            super().__init__(groups, eps=1e-3)

    def run(rank):
        warnings.simplefilter("error")
        twins = ShardedTwins(3, factory, Choosy, groups)
        assert twins.optimizer.param_groups[1]["lr"] == 0.05
        twins.train(1)
        for module, optimizer in (twins.module, twins.optimizer), (twins.reference, twins.plain):
            module["c"].weight.factor = 0.1
            optimizer.param_groups[0]["shape"] = lambda x: x * 2
        twins.train(1)

        twins = ShardedTwins(2, Stack, Sorting, lambda m: [{"params": list(m.parameters())}])
        twins.train(1)
        isograd.save(tmp_path / "saved", twins.model, twins.optimizer)
        plain = Sorting([{"params": list(twins.reference.parameters())}])
        isograd.load(tmp_path / "saved", twins.reference, plain)
        for parameter in twins.reference.parameters():
            torch.testing.assert_close(plain.state[parameter], twins.plain.state[parameter])
        isograd.load(tmp_path / "saved", twins.model, twins.optimizer)
        twins.train(1)

    run_ranks(2, run)


def test_what_ranks_write_differently_is_refused_or_stays_with_each():
    class Logging(Descent):
        def before(self, group, used):
            group["norm"] = sum(float(p.grad.norm()) for p in used)

    class LateCoupling(Descent):
        def before(self, group, used):
            if used and used[0].numel() > 16:  # The trial's tensors are smaller.
                group["lr"] = 1 / sum(float(p.grad.norm()) for p in used)

    class Scribbling(Descent):
        def rate(self, group, parameter):
            group["lr"] = 0.1 / (1 + float(parameter.grad.norm()))
            return group["lr"]

    class Clipping(Descent):
        def rate(self, group, parameter):
            return 1 / sum(p.grad.norm() for p in group["params"]) if "clip" in group else 0.1

    def run(rank):
        twins = ShardedTwins(2, Stack, Logging)
        with pytest.warns(UserWarning, match="'norm' to group 0") as caught:
            twins.train(2)
        assert len(caught) == 1
        assert "norm" not in twins.optimizer.param_groups[0]

        with pytest.warns(UserWarning, match="'lr' to group 0"):
            ShardedTwins(2, Stack, Scribbling).train(2)

        with pytest.raises(isograd.UsageError, match=r"'lr' of group 0.*cannot be sharded"):
            ShardedTwins(2, Stack, LateCoupling).train(1)
        ShardedTwins(2, Stack, LateCoupling, one_group_each).train(2)

        first, second = Stack("ab").values()
        groups = [{"params": first.parameters()}, {"params": second.parameters(), "clip": True}]
        with pytest.raises(isograd.UsageError, match="needs all parameters at once"):
            isograd.ShardedOptimizer(groups, Clipping)

    run_ranks(2, run)


def test_what_slices_cannot_stand_in_for_is_refused_and_the_remedies_work(tmp_path):
    def halve(parameter):
        return parameter.register_hook(lambda gradient: gradient / 2)

    def hook_accumulator(parameter):
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        return node, node.register_hook(print)

    class Hooking(Descent):
        def __init__(self, params, register):
            super().__init__(params)
            self.handles = [register(p) for p in self.param_groups[0]["params"]]

    class Splitting(Descent):
        def __init__(self, groups):
            super().__init__(
                [{"params": g["params"]} for g in groups] + [{"params": []}] * (len(groups) == 1)
            )

    class Counting(Descent):
        def before(self, group, used):
            self.state["k"] = self.state.get("k", 0) + 1

    def run(rank):
        for register in halve, hook_accumulator, lambda p: p.register_post_accumulate_grad_hook(id):
            with pytest.raises(isograd.UsageError, match="registers hooks"):
                ShardedTwins(2, Stack, Hooking, register=register)
        twins = ShardedTwins(2, Stack, Descent)
        for parameter in *twins.module.parameters(), *twins.reference.parameters():
            halve(parameter)
        twins.train(2)

        with pytest.raises(isograd.UsageError, match="makes 2 parameter groups out of 1"):
            ShardedTwins(2, Stack, Splitting)
        ShardedTwins(2, Stack, Splitting, one_group_each).train(1)

        twins = ShardedTwins(2, Stack, Counting)
        twins.train(1)
        for pair in (twins.model, twins.optimizer), (twins.reference, twins.plain):
            with pytest.raises(isograd.UsageError, match=r"state\['k'\]"):
                isograd.save(tmp_path / "saved", *pair)
        with pytest.raises(isograd.UsageError, match=r"state\['k'\]"):
            twins.optimizer.consolidate_state_dict()

    run_ranks(2, run)


def test_a_rate_that_is_a_tensor_resumes_under_its_scheduler(tmp_path):
    def run(rank):
        for kind in optim.AdamW, optim.RMSprop, type("Custom", (optim.AdamW,), {}):

            def start(kind=kind):
                twins = ShardedTwins(2, lambda: Stack("a"), kind, lr=torch.tensor(0.0), eps=1e-3)
                twins.plain.param_groups[0]["lr"] = torch.tensor(0.0)
                pair = twins.optimizer, twins.plain
                assert pair[0].param_groups[0]["lr"] == 0
                return twins, [optim.lr_scheduler.OneCycleLR(each, 0.01, 8) for each in pair]

            def train(twins, schedulers):
                for _ in range(2):
                    twins.train(1)
                    for scheduler in schedulers:
                        scheduler.step()

            twins, schedulers = start()
            train(twins, schedulers)
            path = tmp_path / "saved"
            isograd.save(path, twins.model, twins.optimizer, schedulers[0].state_dict())
            resumed, (scheduler, _) = start()
            resumed.reference, resumed.plain = twins.reference, twins.plain
            scheduler.load_state_dict(isograd.load(path, resumed.model, resumed.optimizer))
            train(resumed, [scheduler, schedulers[1]])

    run_ranks(2, run)


def test_eval_works_again_after_a_step_that_went_back_to_training():
    class Shifting(Descent):
        shift = 0

        @torch.no_grad()
        def move_to(self, shift):
            for parameter in self.param_groups[0]["params"]:
                parameter.add_(shift - self.shift)
            self.shift = shift

        def train(self):
            self.move_to(0)

        def eval(self):
            self.move_to(0.01)

        def before(self, group, used):
            self.train()

    def run(rank):
        twins = ShardedTwins(2, Stack, Shifting)
        for _ in range(2):
            twins.optimizer.eval()
            twins.plain.eval()
            twins.compare()
            twins.train(1)

    run_ranks(2, run)
