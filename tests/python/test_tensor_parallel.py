"""tensor_parallel on one group of ranks, against the unsplit model."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import get_total_norm
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import isograd
from ranks import run_ranks
from split_models import PLAN, VOCABULARY, assert_same_gradients, loss_of, net, own_part, tokens

WHOLE_OUTPUTS = {
    "embedding": "embedding_colwise",
    "blocks.*.up": "colwise_gather_output",
    "blocks.*.down": "rowwise_split_input",
}


@pytest.mark.parametrize(
    ("size", "plan", "backend"),
    [(3, PLAN, "isograd"), (3, WHOLE_OUTPUTS, "isograd"), (2, PLAN, "gloo"), (1, PLAN, "isograd")],
)
def test_trains_as_the_unsplit_model_with_torchs_own_clipping(size, plan, backend):
    def run(rank):
        twin, model = net(), isograd.tensor_parallel(net(seed=rank), plan)
        assert model.head.weight is model.embedding.weight
        assert model.blocks[0].down.weight.shape[1] == len(range(rank, 13, size))
        optimizers = [torch.optim.AdamW(each.parameters(), lr=0.1) for each in (model, twin)]
        for step, order in enumerate([2, float("inf"), 1]):
            norms = []
            for each, optimizer in zip((model, twin), optimizers, strict=True):
                optimizer.zero_grad()
                for micro_batch in range(2):
                    penalty = sum(block.scale.factor.square().sum() for block in each.blocks)
                    (loss_of(each, tokens(2 * step + micro_batch)) + penalty).backward()
                norms.append(nn.utils.clip_grad_norm_(each.parameters(), 0.1, order))
                optimizer.step()
            assert norms[1] > 0.1
            assert_close(*norms)
            assert_same_gradients(model, twin)
        for pick in (lambda p: p, lambda p: p.grad.detach()):
            assert_close(*(get_total_norm(map(pick, each.parameters())) for each in (model, twin)))
        assert_close(isograd.clip_grad_norm(model, 1e9), isograd.clip_grad_norm(twin, 1e9))
        assert_close(model.state_dict(), twin.state_dict())

    run_ranks(size, run, backend=backend)


def test_differentiates_twice_and_under_autocast():
    def run(rank):
        twin, model = net(), isograd.tensor_parallel(net(), PLAN)
        for each in (model, twin):
            x = each.embedding(tokens(0))
            (slope,) = torch.autograd.grad(each.blocks(x).square().sum(), x, create_graph=True)
            slope.square().sum().backward()
        assert_same_gradients(model, twin)

        with torch.autocast("cpu"):
            outputs = [each.float()(tokens(0)) for each in (model, twin)]
        assert_close(*outputs, rtol=0.05, atol=0.3)

    run_ranks(2, run)


def test_the_split_cross_entropy_is_torchs():
    def run(rank):
        torch.manual_seed(0)
        whole = torch.randn(2, 6, 11, dtype=torch.double) * 30
        targets = torch.randint(11, (2, 6))
        targets[0, :2] = -100
        columns = [slice(0, 2), slice(2, 9), slice(9, 11)][rank]
        masked = whole.clone()
        masked[..., 9:] = -torch.inf
        cases = [(whole, targets, {"reduction": each}) for each in ("mean", "sum", "none")]
        cases += [(whole, targets, {"label_smoothing": 0.1}), (masked, targets.clamp_max(8), {})]
        cases += [(whole, targets.clamp_min(3), {"ignore_index": 3})]
        for values, classes, options in cases:
            all_logits, own = (v.clone().requires_grad_() for v in (values, values[..., columns]))
            expected = nn.functional.cross_entropy(all_logits.movedim(2, 1), classes, **options)
            loss = isograd.vocab_parallel_cross_entropy(own, classes, **options)
            assert_close(loss, expected)
            (loss.square().sum() + expected.square().sum()).backward()
            assert_close(own.grad, all_logits.grad[..., columns])

        with pytest.raises(isograd.UsageError, match="vocabulary of 11"):
            isograd.vocab_parallel_cross_entropy(own, targets.clamp_min(0) + 11)
        gathered = isograd.tensor_parallel(net(), PLAN)(tokens(0))
        with pytest.raises(isograd.UsageError, match="head has gathered"):
            isograd.vocab_parallel_cross_entropy(gathered, tokens(0))
        with pytest.raises(isograd.UsageError, match="targets of"):
            isograd.vocab_parallel_cross_entropy(own, targets[0])

    run_ranks(3, run)


def test_dropout_is_shared_on_whole_activations_and_not_on_split_ones():
    def run(rank):
        twin, model = (net(outer_dropout=0.5) for _ in range(2))
        isograd.tensor_parallel(model, PLAN)
        torch.manual_seed(0)
        expected = twin(tokens(0))
        torch.manual_seed(rank)
        assert_close(model(tokens(0)), expected)

        model = isograd.tensor_parallel(net(outer_dropout=0.5, inner_dropout=0.5), PLAN)
        masks, gradients = [], []
        model.blocks[0].inner.register_forward_hook(lambda m, x, y: masks.append(y[..., :6] == 0))
        for recomputed in ("nothing", "blocks", "their ends"):
            torch.manual_seed(1)
            model.zero_grad()
            x = model.embedding(tokens(0, rows=20))
            for block in model.blocks:
                if recomputed == "their ends":
                    y = block.norm(x)
                    y = block.scale(block.up(y).tanh() * block.gate(y))
                    end = nn.Sequential(block.inner, block.down, block.outer)
                    x = x + checkpoint(end, y, use_reentrant=False)
                else:
                    x = (
                        block(x)
                        if recomputed == "nothing"
                        else checkpoint(block, x, use_reentrant=False)
                    )
            x.square().sum().backward()
            gradients.append(model.embedding.weight.grad)
        assert_close(gradients[1:], gradients[:1] * 2)
        output = model(tokens(0, rows=20))
        assert not masks[-1].equal(masks[0])
        return masks[0], output.detach()

    first, second = run_ranks(2, run)
    assert not first[0].equal(second[0])
    assert first[1].equal(second[1])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("batch", "different batches"),
        ("inner batch", "different inputs for blocks.0.up"),
        ("targets", "different gradients for"),
        ("plan", r"blocks.1.scale.factor.*replicated_with_grad_allreduce"),
        ("calls", "different points"),
    ],
)
def test_ranks_that_disagree_are_noticed(mistake, message):
    def run(rank):
        plan = PLAN | ({"blocks.*.scale": "replicate"} if mistake == "plan" else {})
        model = isograd.tensor_parallel(net(), plan)
        x = torch.randn(3, 8, dtype=torch.double, generator=torch.Generator().manual_seed(rank))
        mistakes = {
            "batch": lambda: model(tokens(rank)),
            "inner batch": lambda: model.blocks(x),
            "targets": lambda: model(tokens(0))[..., rank].sum().backward(),
            "plan": lambda: [(loss_of(model, tokens(0)) * k).backward() for k in (0, torch.inf, 1)],
            "calls": lambda: model.blocks[rank](x * 0),
        }
        with pytest.raises(isograd.MismatchError, match=message):
            mistakes[mistake]()

    run_ranks(2, run)


class Attention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.n_head = heads
        self.q, self.out = nn.Linear(12, 12), nn.Linear(12, 12)

    def forward(self, x):
        q = self.q(x).view(len(x), self.n_head, -1).transpose(0, 1)
        return self.out(((q @ q.mT).softmax(-1) @ q).transpose(0, 1).flatten(1))


def test_what_cannot_be_split_is_refused_by_name_and_stays_whole():
    def run(rank):
        heads = {"q": "colwise", "out": "rowwise"}
        with torch.device("meta"):
            blank = Attention(2)
        for model, plan, message in [
            (net(), None, "has no tp_plan"),
            (net(), PLAN | {"head": "grouped_gemm"}, "'head' the style 'grouped_gemm'"),
            (net(), PLAN | {"block.*.up": "colwise"}, r"'block.\*.up' matches nothing"),
            (net(), {"blocks.*.norm": "colwise"}, "blocks.0.norm is a LayerNorm"),
            (net(), {"blocks.*.scale": "replicated_with_grad_allreduce"}, "gradients are whole"),
            (net(), PLAN | {"head": "rowwise"}, "tied to one that the plan splits"),
            (net(), PLAN | {"head": "replicate"}, "keeps head whole"),
            (nn.Sequential(nn.Linear(4, 1)), {"0": "colwise"}, "1 features to divide"),
            (nn.Sequential(Attention(3)), {f"0.{k}": v for k, v in heads.items()}, "3 attention h"),
            (blank, heads, "meta device"),
            (isograd.DistributedDataParallel(Attention(2)), heads, "tensor_parallel first"),
        ]:
            shapes = [each.shape for each in model.parameters()]
            with pytest.raises(isograd.UsageError, match=message):
                isograd.tensor_parallel(model, plan)
            assert shapes == [each.shape for each in model.parameters()]

        torch.manual_seed(0)
        twin, x = Attention(4), torch.randn(5, 12)
        model = isograd.tensor_parallel(copy.deepcopy(twin), heads)
        assert_close(model(x), twin(x))
        for action, message in [
            (lambda: isograd.tensor_parallel(model, heads), "split already"),
            (lambda: isograd.DistributedDataParallel(model), r'mesh\["data"\]'),
            (lambda: isograd.ShardedOptimizer(model.parameters(), torch.optim.SGD), "same slices"),
            (lambda: nn.parallel.DistributedDataParallel(model), r'mesh\["data"\]'),
            (lambda: pickle.dumps(model), "cannot be pickled"),
            (lambda: setattr(model, "q", nn.Sequential(model.q, nn.Linear(6, 6))), "adapters"),
        ]:
            with pytest.raises(isograd.UsageError, match=message):
                action()
        model.q.weight = nn.Parameter(model.q.weight.detach())
        with pytest.raises(isograd.UsageError, match="has been replaced"):
            model(x)
        with pytest.raises(IndexError):
            isograd.tensor_parallel(net(), PLAN)(torch.tensor([VOCABULARY]))

    run_ranks(2, run)


def test_an_optimizer_that_needs_whole_matrices_is_refused_before_it_changes_anything():
    def run(rank):
        alone, _ = dist.new_subgroups(1)
        model = isograd.tensor_parallel(net(), PLAN)
        loss_of(model, tokens(0)).backward()
        matrix = model.blocks[0].up.weight
        before = matrix.clone()
        for kind in (torch.optim.Muon, torch.optim.Adafactor):
            with pytest.raises(isograd.UsageError, match=f"{kind.__name__} needs whole matrices"):
                kind([matrix], lr=0).step()
            with pytest.raises(isograd.UsageError, match="needs whole matrices"):
                isograd.ShardedOptimizer([matrix], kind, alone)
        assert matrix.equal(before)
        torch.optim.Adafactor(model.blocks[0].norm.parameters()).step()
        for kind in (torch.optim.RAdam, torch.optim.Rprop, torch.optim.ASGD):
            kind([matrix]).step()
        assert not matrix.equal(before)

        class OfAModel(torch.optim.AdamW):
            def __init__(self, model):
                super().__init__(model.parameters())

        OfAModel(model).step()

    run_ranks(2, run)


def test_a_loss_scaler_skips_on_all_ranks_if_one_slice_overflows():
    def run(rank):
        model = isograd.tensor_parallel(net().float(), PLAN)
        optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu", 8)
        before = model.state_dict()["head.bias"]
        scaler.scale(loss_of(model, tokens(0))).backward()
        if rank == 1:
            model.blocks[0].up.weight.grad[0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
        assert model.state_dict()["head.bias"].equal(before)

    run_ranks(2, run)


def test_state_dicts_and_copies_behave_as_the_unsplit_models():
    def run(rank):
        twin, model = net(seed=1), isograd.tensor_parallel(net(), PLAN)
        model.load_state_dict(twin.state_dict())
        states = [each.state_dict() for each in (model, twin)]
        for state in states:
            state["blocks.0.down.weight"].mul_(2)
        assert_close(model(tokens(0)), twin(tokens(0)))
        for each in (model, twin):
            each.state_dict()["head.bias"].add_(torch.arange(VOCABULARY))
        assert_close(model.head.bias, own_part(model.head.bias, twin.head.bias))

        other = copy.deepcopy(model)
        for each in (other, twin):
            loss_of(each, tokens(0)).backward()
        assert_same_gradients(other, twin)
        assert_close(other.state_dict(), twin.state_dict())
        assert all(each.grad is None for each in model.parameters())

    run_ranks(2, run)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_an_optimizers_state_dict_is_that_of_the_unsplit_model(is_sharded):
    def run(rank):
        alone, _ = dist.new_subgroups(1)
        twin, model = net(), isograd.tensor_parallel(net(), PLAN)

        def make():
            if is_sharded:
                return isograd.ShardedOptimizer(model.parameters(), torch.optim.Adam, alone)
            return torch.optim.Adam(model.parameters())

        optimizer, twins_optimizer = make(), torch.optim.Adam(twin.parameters())
        for step in range(2):
            for each, its_optimizer in ((model, optimizer), (twin, twins_optimizer)):
                loss_of(each, tokens(step)).backward()
                its_optimizer.step()
            assert_close(optimizer.state_dict()["state"], twins_optimizer.state_dict()["state"])
            optimizer = make()
            optimizer.load_state_dict(copy.deepcopy(twins_optimizer.state_dict()))

    run_ranks(2, run)


def test_runs_compiled_and_in_inference_mode():
    def run(rank):
        twin, model = net(), isograd.tensor_parallel(net(), PLAN)
        with torch.inference_mode():
            assert_close(model(tokens(0)), twin(tokens(0)))
            assert_close(model.state_dict(), twin.state_dict())
        for each in (torch.compile(model, backend="aot_eager"), twin):
            loss_of(each, tokens(0)).backward()
        assert_same_gradients(model, twin)

    run_ranks(2, run)


def test_an_exception_in_one_ranks_forward_aborts_the_step_and_leaves_the_buffers_equal():
    def run(rank):
        layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 6), nn.Linear(6, 4)]
        model = isograd.tensor_parallel(nn.Sequential(*layers), {"2": "colwise", "3": "rowwise"})
        x = torch.randn(8, 4)
        with pytest.raises(isograd.StepAbortedError if rank == 0 else RuntimeError):
            model(x if rank == 0 else x[:, :3])
        model(x).sum().backward()
        return model[1].running_mean

    first, second = run_ranks(2, run)
    assert first.equal(second)


class FusedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads = 4
        self.qkv, self.proj = nn.Linear(8, 24), nn.Linear(8, 8)
        self.up, self.down = nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, self.n_heads, -1)).permute(2, 0, 3, 1, 4)
        x = self.proj(
            nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )
        return self.down(self.up(x).relu())


def test_modules_that_use_split_layers_in_their_own_way_give_the_unsplit_output():
    def run(rank):
        torch.manual_seed(0)
        fused = {"qkv": "colwise_gather_output", "proj": "rowwise_split_input"}
        encoder = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
        wrapped = nn.Sequential(checkpoint_wrapper(FusedBlock()))
        for twin, plan in [
            (FusedBlock(), fused | {"up": "colwise", "down": "rowwise"}),
            (encoder, {"linear1": "colwise", "linear2": "rowwise"}),
            (wrapped, {"0.up": "colwise", "0.down": "rowwise"}),
        ]:
            model, x = isograd.tensor_parallel(copy.deepcopy(twin), plan), torch.randn(2, 5, 8)
            with torch.no_grad():
                assert_close(model(x), twin(x))

    run_ranks(2, run)


def test_drift_and_an_initialiser_after_the_split_draw_warnings(capfd):
    def run(rank):
        twin, model = net().float(), isograd.tensor_parallel(net().float(), PLAN)
        for each in (model, twin):
            torch.manual_seed(1)
            each.blocks[0].down.reset_parameters()
        assert_close(model.state_dict(), twin.state_dict())
        torch.manual_seed(1)
        nn.init.uniform_(model.blocks[1].up.weight, -0.1, 0.1)
        model.blocks[1].down.bias.data.mul_(1 + rank / 100)
        for _ in range(64):
            loss_of(model, tokens(0)).backward()
        dist.barrier()

    run_ranks(2, run)
    said = capfd.readouterr().err
    assert "slices of blocks.1.up.weight are equal" in said
    assert "blocks.1.down.bias has drifted" in said
