import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel as StockDdp
from torch.utils.checkpoint import checkpoint

import isograd
from ranks import run_ranks

WORDS, WIDTH = 150, 32


def tokens(replica, rows=4):
    return torch.randint(WORDS, (rows, 6), generator=torch.Generator().manual_seed(replica))


def language_model(dropout=0.1):
    """The bias of its keys has a gradient that is all rounding."""
    first, last = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
    last.weight = first.weight
    return nn.Sequential(first, Attention(dropout), nn.LayerNorm(WIDTH), last)


def with_two_dropouts():
    """With only one, micro-batches may draw the masks of the whole batch."""
    return nn.Sequential(*language_model(), nn.Dropout())


class Attention(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout = dropout

    def forward(self, x):
        q, k, v = (part(x) for part in self.parts)
        rate = self.dropout if self.training else 0
        return x + nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=rate)


def entropy(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def loss(model, replica):
    return entropy(model(tokens(replica)), tokens(replica + 9))


def adamw(parameters):
    return optim.AdamW(parameters, 1e-2)


def causes(result, of="gradient"):
    return {each.name: each.cause for each in result.differences if each.of == of}


@pytest.mark.parametrize("backend", ["isograd", "gloo"])
@pytest.mark.parametrize("wrap", [None, StockDdp], ids=["ours", "stock"])
def test_a_right_set_up_passes_with_dropout_on(backend, wrap):
    def rank_main(rank):
        torch.manual_seed(rank)
        return [
            isograd.verify(lambda d=dtype: language_model().to(d), loss, wrap=wrap, optimizer=adamw)
            for dtype in (torch.float32, torch.bfloat16)
        ]

    for results in run_ranks(3, rank_main, backend=backend):
        assert [str(each) for each in results] == 2 * [
            "The step of 3 replicas equals that of one process."
        ]
        assert all(results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("level", [1, 2, 3])
def test_sharding_passes(level, dtype):
    def step(model):
        optimizer = isograd.ShardedOptimizer(model.parameters(), optim.AdamW, lr=1e-2)
        listed = [model, model[1]] if level == 3 else []
        wrapped = isograd.ShardedDataParallel(model, optimizer, listed) if level > 1 else None
        wrapped = wrapped or isograd.DistributedDataParallel(model)
        loss(wrapped, dist.get_rank()).backward()
        return optimizer

    def rank_main(_rank):
        result = isograd.verify(
            lambda: language_model().to(dtype), loss, step=step, optimizer=adamw
        )
        assert result.ok, result
        assert not result.without_dropout

    run_ranks(3, rank_main)


@pytest.mark.parametrize("shared", ["replicate", "transmit"])
def test_a_pipeline_passes_with_dropout_off(shared):
    def step(model):
        pipeline = isograd.Pipeline(model, entropy, 2, 3, balance=[2, 3], shared=shared)
        return pipeline.forward_backward(tokens(pipeline.replica), tokens(pipeline.replica + 9))

    def rank_main(_rank):
        result = isograd.verify(with_two_dropouts, loss, step=step, optimizer=adamw, replicas=2)
        assert result.ok, result
        assert result.without_dropout

    run_ranks(4, rank_main)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.sparse = nn.Embedding(WORDS, 8, sparse=True)
        self.complex = nn.Parameter(torch.randn(8, dtype=torch.cfloat))
        self.transposed = nn.Parameter(torch.randn(8, 8).t())
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.rare = nn.Linear(8, 8)
        self.norm = nn.BatchNorm1d(6)
        self.whole = nn.Parameter(torch.arange(3), requires_grad=False)
        self.register_buffer("links", torch.eye(8).to_sparse_csr())
        self.noise = torch.randn(8)
        self.empty = nn.Parameter(torch.ones(0))

    def forward(self, replica):
        x = self.norm(self.frozen(self.sparse(tokens(replica))))
        x = checkpoint(self.rare, x, use_reentrant=True) if replica == 1 else x
        return ((x @ self.transposed + self.noise) * self.complex).abs().mean() + self.empty.sum()


def test_odd_parameters_raise_no_alarm_and_their_faults_are_found():
    def rank_main(_rank):
        return [
            isograd.verify(Odd, lambda model, replica: model(replica), wrap=wrap)
            for wrap in (None, lambda model: model)
        ]

    right, bare = run_ranks(3, rank_main)[2]
    assert right.ok, right
    assert causes(bare) == {
        **dict.fromkeys(["complex", "transposed", "sparse.weight"], "never_reduced"),
        **dict.fromkeys(["norm.weight", "norm.bias"], "never_reduced"),
        **dict.fromkeys(["rare.weight", "rare.bias"], "no_gradient"),
    }


def test_micro_batches_under_autocast_raise_no_alarm():
    def narrow_loss(model, replica, rows=slice(None)):
        with torch.autocast("cpu"):
            return entropy(model(tokens(replica)[rows]), tokens(replica + 9)[rows])

    def step(model):
        wrapped = isograd.DistributedDataParallel(model.train())
        for rows in (slice(0, 2), slice(2, 4)):
            (narrow_loss(wrapped, dist.get_rank(), rows) / 2).backward()

    def make():
        return nn.Sequential(*language_model(0), nn.Dropout(), nn.Dropout())

    result = run_ranks(2, lambda _: isograd.verify(make, narrow_loss, step=step))[0]
    assert (result.ok, result.without_dropout) == (True, True), result


def test_the_default_step_accumulates_and_clips():
    def rank_main(_rank):
        options = {"microbatches": 3, "max_norm": 0.1}
        for wrap in (None, StockDdp):
            result = isograd.verify(with_two_dropouts, loss, wrap=wrap, **options)
            assert (result.ok, result.without_dropout) == (True, False), result
        # A mean of the micro-batches' means is not the mean over their items.
        return isograd.verify(language_model, unequal, **options)

    result = run_ranks(2, rank_main)[0]
    assert set(causes(result).values()) == {"unequal_counts"}, result


def test_a_parameter_of_one_replica_that_is_summed():
    def step(model):
        wrapped = isograd.DistributedDataParallel(model)
        (2 * wrapped(dist.get_rank())).backward()

    result = run_ranks(2, lambda _: isograd.verify(Odd, Odd.forward, step=step))[0]
    assert causes(result)["rare.weight"] == "summed"


def test_noise_that_no_mode_turns_off_is_named():
    def noisy(model, replica):
        return entropy(model(tokens(replica)) * torch.rand(WORDS), tokens(replica + 9))

    def wrap(model):
        torch.rand(1)
        return isograd.DistributedDataParallel(model)

    result = run_ranks(2, lambda _: isograd.verify(language_model, noisy, wrap=wrap))[0]
    assert not result.ok
    assert "draws random numbers even in evaluation mode" in result.summary


def summing(model):
    def hook(_state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(first)

    def first(future):
        return future.value()[0]

    wrapped = StockDdp(model)
    wrapped.register_comm_hook(None, hook)
    return wrapped


def dropping_rank_2(model):
    def hook(state, bucket):
        bucket.buffer().mul_(dist.get_rank() != 2)
        return default_hooks.allreduce_hook(state, bucket)

    wrapped = StockDdp(model)
    wrapped.register_comm_hook(None, hook)
    return wrapped


def unequal(model, replica):
    rows = 2 + 3 * replica
    return entropy(model(tokens(replica, rows)), tokens(replica + 9, rows)), torch.tensor(rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("wrap", "loss_function", "cause"),
    [
        (StockDdp, lambda model, r: loss(getattr(model, "module", model), r), "never_reduced"),
        (summing, loss, "summed"),
        (dropping_rank_2, loss, "rank_missing"),
        (StockDdp, unequal, "unequal_counts"),
    ],
)
def test_faults_of_stock_ddp_are_named(wrap, loss_function, cause, dtype):
    def rank_main(_rank):
        return isograd.verify(lambda: language_model().to(dtype), loss_function, wrap=wrap)

    results = run_ranks(3, rank_main, backend="gloo")
    assert results[0] == results[2]
    assert not results[0]
    expected = {name: cause for name, _ in language_model().named_parameters()}
    del expected["1.parts.1.bias"]
    assert causes(results[0]) == expected, results[0]
    assert results[0].differences[0].ranks == [0, 1, 2]


def test_stock_ddp_misses_a_parameter_that_is_unfrozen_later():
    def wrap(model):
        model[2].weight.requires_grad_(False)
        wrapped = StockDdp(model)
        model[2].weight.requires_grad_()
        return wrapped

    result = run_ranks(2, lambda _: isograd.verify(language_model, loss, wrap=wrap))[0]
    assert causes(result) == {"2.weight": "never_reduced"}
    assert causes(result, "weight") == {"2.weight": "gradient"}


def test_torchs_pipeline_misses_a_stages_share_of_a_tied_weight():
    def step(model):
        rank = dist.get_rank()
        stage = PipelineStage(model[2 * rank : 2 * rank + 2], rank, 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, entropy)
        schedule.step(*([] if rank else [tokens(0)]), target=tokens(9))

    def rank_main(_rank):
        return isograd.verify(language_model, loss, step=step, replicas=1)

    if torch.__version__ < "2.10":
        pytest.skip("The stages of this torch greet each other with mismatched dtypes.")
    assert causes(run_ranks(2, rank_main, backend="gloo")[0]) == {"0.weight": "stage_missing"}


def test_a_tolerance_admits_compressed_gradients():
    def wrap(model):
        wrapped = StockDdp(model)
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return wrapped

    def rank_main(_rank):
        return [
            isograd.verify(language_model, loss, wrap=wrap, tolerance=tolerance).ok
            for tolerance in (None, 1e-2)
        ]

    assert run_ranks(2, rank_main)[0] == [False, True]


def test_a_gradient_that_one_process_lacks_and_a_step_that_trains_a_copy():
    def fill(model):
        isograd.DistributedDataParallel(model)(0).backward()
        model.unused.bias.grad = torch.zeros(2)

    def rank_main(_rank):
        assert causes(isograd.verify(Odd, lambda model, _: model(0), step=fill)) == {
            "unused.bias": "extra_gradient"
        }
        result = isograd.verify(language_model, loss, wrap=copy.deepcopy)
        assert set(causes(result).values()) == {"no_gradient"}

    run_ranks(1, rank_main)


def test_bad_arguments_and_exceptions_leave_the_job_sound():
    def forgets_its_optimizer(model):
        optimizer = isograd.ShardedOptimizer(model.parameters(), optim.SGD)
        wrapped = isograd.ShardedDataParallel(model, optimizer)
        loss(wrapped, dist.get_rank()).backward()

    def converts(model):
        isograd.SyncBatchNorm.convert_sync_batchnorm(model)(0).backward()

    def fails_on_rank_1(model, replica):
        return loss(model, replica) + {0: 0}[dist.get_rank()]

    def rank_main(rank):
        for arguments, options, words in [
            ((language_model(), loss), {}, "not a model"),
            ((list, loss), {}, "returned list"),
            ((language_model, lambda *_: 1.0), {}, "not 1.0"),
            ((language_model, loss), {"wrap": StockDdp, "step": print}, "not both"),
            ((language_model, loss), {"step": lambda _: "done"}, "optimizers or None"),
            ((language_model, lambda model, _: loss(model, rank)), {}, "second argument alone"),
            ((lambda: language_model(0), lambda m, _: loss(m, 0)), {}, "same gradients for all"),
            ((language_model, loss), {"step": forgets_its_optimizer}, "return its optimizer"),
            ((language_model, loss), {"step": lambda _: None, "max_norm": 1}, "must clip"),
            ((Odd, Odd.forward), {"step": converts}, "Convert the model in the factory"),
        ]:
            with pytest.raises(isograd.UsageError, match=words):
                isograd.verify(*arguments, **options)
        with pytest.raises(KeyError) if rank else pytest.raises(isograd.UsageError, match="Rank 1"):
            isograd.verify(language_model, fails_on_rank_1)
        assert isograd.verify(language_model, loss)

    run_ranks(2, rank_main)
