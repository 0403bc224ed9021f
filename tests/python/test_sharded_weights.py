"""At level 3, whatever a program does to the weights has its effect in one process, or raises."""

import contextlib
import copy
import gc
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import isograd
from ranks import run_ranks
from sharded import WIDTH, ShardedTwins, Stack, loss_of, rows


def stack_with(layer, name="b"):
    def build():
        module = Stack()
        module[name] = layer(WIDTH, WIDTH)
        return module

    return build


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data.tril_()
        return super().forward(x)


class Adapting(nn.Linear):
    """From its third call on, it writes its batch into the range of the last rank alone."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 2 and dist.get_rank() == 0:
            self.weight.data[-1] = x[0]
        return super().forward(x)


def test_an_edit_through_data_in_forward_is_kept():
    run_ranks(3, lambda rank: ShardedTwins(3, stack_with(Masked)).train())


@pytest.mark.parametrize("name", ["a", "c"])
def test_edits_in_forward_that_differ_are_refused(name):
    def work(rank):
        twins = ShardedTwins(3, stack_with(Adapting, name))
        for _ in range(2):
            loss_of(twins.model, rank).backward()
        with pytest.raises(isograd.UsageError, match=f"module {name} were edited differently"):
            loss_of(twins.model, rank).backward()
        twins.module[name].calls = 0
        loss_of(twins.model, rank).backward()

    run_ranks(3, work)


def test_an_embedding_with_max_norm_is_refused_and_works_unsharded():
    def work(rank):
        for shards_it in (True, False):
            module = nn.Sequential(nn.Embedding(9, 4, max_norm=0.1), nn.Linear(4, 4))
            optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD, lr=0.1)
            model = isograd.ShardedDataParallel(module, optimizer, module[1 - shards_it :])
            refusal = pytest.raises(isograd.UsageError, match="max_norm")
            with refusal if shards_it else contextlib.nullcontext():
                model(torch.tensor([rank])).sum().backward()

    run_ranks(2, work)


def test_edits_under_gathered_are_kept_only_if_all_ranks_make_them():
    def work(rank):
        twins = ShardedTwins(3)
        with (
            pytest.raises(isograd.UsageError, match="differently on ranks 0 and 2"),
            twins.model.gathered(),
        ):
            twins.module["a"].bias.data.zero_()
            twins.module["c"].weight.data.add_(rank // 2)
        twins.compare()

        different = {name: value + rank for name, value in twins.reference.state_dict().items()}
        with pytest.raises(isograd.UsageError, match="edited differently"):
            twins.module.load_state_dict(different)
        twins.compare()

        with twins.model.gathered():
            for module in (twins.module, twins.reference):
                module["c"].weight.data.add_(0.01)
        twins.train(1)

    run_ranks(3, work)


def test_everything_is_local_inside_gathered():
    def work(rank):
        twins = ShardedTwins(3)
        twins.train(2)
        with twins.model.gathered():
            if rank == 1:
                slopes = []
                for model in (twins.model, twins.reference):
                    x = rows(0).requires_grad_()
                    slopes += torch.autograd.grad(model(x).sum(), x)
                torch.testing.assert_close(*slopes)
                with pytest.raises(KeyError):
                    twins.model(rows(0), "ax")
                with twins.model.gathered(twins.module["b"]):
                    twins.compare()
        twins.train(2)

    run_ranks(3, work)


@pytest.mark.parametrize("next_use", ["forward", "update", "save"])
@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("is_held", [False, True])
def test_an_edit_to_a_state_dict_takes_effect(next_use, through_data, is_held, tmp_path):
    def work(rank):
        twins = ShardedTwins(3)
        twins.train(2)
        twins.backward()
        states = [module.state_dict() for module in (twins.module, twins.reference)]
        for value in (each for state in states for each in state.values()):
            (value.data if through_data else value).mul_(0.5)
        del value
        if not is_held:
            del states
        if next_use == "update":
            twins.update()
        elif next_use == "save":
            isograd.save(tmp_path / "run", twins.model)
            isograd.load(tmp_path / "run", twins.model)
        twins.train(1)

    run_ranks(3, work)


def test_edits_through_several_state_dicts_add_up_or_draw_a_warning(capfd):
    def work(rank):
        twins = ShardedTwins(3)
        for module in (twins.module, twins.reference):
            first, second = module.state_dict(), module.state_dict()
            first["a.weight"][0], second["a.weight"][-1] = 0.1, 0.2
        twins.train(1)

        with twins.model.gathered():
            twins.module.state_dict()["a.bias"].zero_()
            for module in (twins.module, twins.reference):
                module["a"].bias.data.add_(1)
        twins.train(1)

    run_ranks(2, work)
    assert capfd.readouterr().err.count("does not reach the model") == 2


def test_a_model_can_be_wrapped_again_with_other_units():
    def work(rank):
        twins = ShardedTwins(3)
        for units in ([twins.module], twins.module.children(), [twins.module]):
            twins.train(1)
            twins.model = isograd.ShardedDataParallel(twins.module, twins.optimizer, units)
        twins.train(1)

    run_ranks(2, work)


def test_a_unit_cannot_take_anothers_weight_but_can_copy_it():
    def work(rank):
        twins = ShardedTwins(3)
        a, b = twins.module["a"], twins.module["b"]
        a.weight, b.weight = b.weight, a.weight
        with pytest.raises(RuntimeError, match="cannot take it over, but can copy"):
            twins.train(1)
        a.weight, b.weight = b.weight, a.weight
        with twins.model.gathered():
            for module in (twins.module, twins.reference):
                module["a"].weight.data.copy_(module["b"].weight)
        twins.train(1)

    run_ranks(2, work)


def test_torchs_distributed_checkpoint_loads_in_place(tmp_path):
    def work(rank):
        twins = ShardedTwins(3)
        dcp.save(twins.module.state_dict(), checkpoint_id=tmp_path)
        initial = copy.deepcopy(twins.reference.state_dict())
        twins.train(2)
        dcp.load(twins.module.state_dict(), checkpoint_id=tmp_path)
        twins.reference.load_state_dict(initial)
        twins.train(1)

    run_ranks(2, work)


def test_equal_edits_to_a_state_dict_outlast_an_aborted_step():
    def work(rank):
        twins = ShardedTwins(3)
        for model in (twins.module, twins.reference):
            model.state_dict()["b.weight"].mul_(2)
        # Only rank 1 comes to ask for the edited module.
        with pytest.raises(isograd.StepAbortedError if rank else KeyError):
            twins.model(rows(rank), "ab" if rank else "ax")
        twins.train(1)

    run_ranks(2, work)


def test_an_edit_to_a_state_dict_is_refused_on_one_rank_and_warned_of_when_late(capfd):
    def work(rank):
        twins = ShardedTwins(3)
        state = twins.module.state_dict()
        state["b.weight"].add_(rank)
        with pytest.raises(isograd.UsageError, match="edited differently"):
            twins.compare()
        twins.train(1)

        state["b.weight"].zero_()
        twins.train(1)
        for module in (twins.module, twins.reference):
            module.load_state_dict(state)
        twins.module.state_dict()["a.bias"].clone().zero_()
        twins.train(1)

    run_ranks(2, work)
    assert capfd.readouterr().err.count("does not reach the model") == 2


def test_a_state_dict_frees_its_memory_when_it_is_dropped():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 2**20

    def work(rank):
        module = nn.Sequential(nn.Linear(4096, 4096))
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD, lr=0.1)
        state = isograd.ShardedDataParallel(module, optimizer, module).state_dict()
        before = resident_mib()
        del state
        gc.collect()
        assert before - resident_mib() > 60

    run_ranks(2, work)


class Balanced(nn.Linear):
    """Leaves two losses behind, which it computes after its output."""

    def forward(self, x):
        output = super().forward(x)
        self.balance = (x.tanh() @ self.weight.T).softmax(1).square().sum()
        self.losses = {"norm": self.weight.square().sum() / 100}
        return output


@pytest.mark.parametrize("name", ["a", "c"])
@pytest.mark.parametrize("uses_output", [True, False])
def test_a_loss_may_leave_a_unit_as_an_attribute(name, uses_output):
    def step(model, rank):
        loss, layer = loss_of(model, rank), getattr(model, "module", model)[name]
        side = layer.balance + layer.losses["norm"]
        (loss + side if uses_output else side).backward()

    run_ranks(2, lambda rank: ShardedTwins(3, stack_with(Balanced, name)).train(2, step))


def per_sample_gradients(model, x):
    def loss(parameters, row):
        return torch.func.functional_call(model, parameters, row).sum()

    parameters = dict(model.named_parameters())
    gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
    return sum(each.square().mean() for each in gradients.values())


def forward_mode(model, x):
    with torch.autograd.forward_ad.dual_level():
        dual = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
        return torch.autograd.forward_ad.unpack_dual(dual).tangent


TRANSFORMS = {
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),))[1],
    "vjp": lambda model, x: torch.func.vjp(model, x)[1](x.cos())[0],
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).sum())(x),
    "vmap": lambda model, x: torch.func.vmap(model)(x),
    "jacrev": lambda model, x: torch.func.jacrev(model)(x[0]),
    "jacfwd": lambda model, x: torch.func.jacfwd(model)(x[0]),
    "hessian": lambda model, x: torch.func.hessian(lambda x: model(x).sum())(x[0]),
    "per-sample gradients": per_sample_gradients,
    "forward mode": forward_mode,
}


@pytest.mark.parametrize("level", [2, 3])
def test_function_transforms_give_the_result_of_one_process(level):
    def work(rank):
        twins = ShardedTwins(level)
        for transform in TRANSFORMS.values():
            twins.train(
                2, lambda model, rank, f=transform: f(model, rows(rank)).square().sum().backward()
            )

    run_ranks(2, work)
