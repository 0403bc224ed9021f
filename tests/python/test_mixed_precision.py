"""param_dtype and reduce_dtype, and autocast on sharded weights."""

import contextlib
import copy
import ctypes
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import isograd
from ranks import run_ranks
from sharded import WIDTH, Stack, rows

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


class Net(nn.Module):
    """Has a frozen weight, one that two blocks share, and parameters outside the blocks."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.blocks[2].weight = self.blocks[0].weight
        self.blocks[1].weight.requires_grad_(False)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.head = nn.Linear(WIDTH, 7)

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return self.head(x * self.gain)


def built(factory=Net, seed=0):
    torch.manual_seed(seed)
    return factory()


def shard(module, units="auto", optimizer_class=optim.SGD, lr=0.1, **options):
    optimizer = isograd.ShardedOptimizer(module.parameters(), optimizer_class, lr=lr)
    return isograd.ShardedDataParallel(module, optimizer, units, **options), optimizer


def loss_of(model, x):
    return model(x).float().square().sum()


def mean_gradients(module, batches, param_dtype, reduce_dtype, divisor):
    """What one process gets from a copy in `param_dtype`, if it sums in 32 bits and rounds once."""
    twin, sums = copy.deepcopy(module).to(param_dtype), {}
    for x in batches:
        twin.zero_grad()
        loss_of(twin, x.to(param_dtype)).backward()
        for name, parameter in twin.named_parameters():
            if parameter.grad is not None:
                sums[name] = sums.get(name, 0) + parameter.grad.to(reduce_dtype).float()
    return {name: (total / divisor).to(reduce_dtype).float() for name, total in sums.items()}


def follow(reference, gradients, module):
    """Compares a step of SGD, and takes over the weights so that rounding does not build up."""
    with torch.no_grad():
        for name, gradient in gradients.items():
            reference.get_parameter(name).sub_(gradient, alpha=0.1)
    state = module.state_dict()
    assert_close(state, reference.state_dict(), rtol=0, atol=1e-6)
    reference.load_state_dict(state)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("units", "param_dtype", "reduce_dtype"),
    [
        ("auto", BF16, None),
        ("auto", BF16, FP32),
        ("auto", FP16, None),
        ("auto", None, BF16),
        ((), None, BF16),
    ],
)
def test_training_follows_one_process(units, param_dtype, reduce_dtype):
    def run(rank):
        reference, module = built(), built(seed=rank)
        trained = [each for each in module.parameters() if each is not module.gain]
        optimizer = isograd.ShardedOptimizer(trained, optim.SGD, lr=0.1)
        dtypes = {"param_dtype": param_dtype, "reduce_dtype": reduce_dtype}
        model = isograd.ShardedDataParallel(module, optimizer, units, bucket_cap_mb=0.01, **dtypes)
        for step in range(3):
            model.zero_grad()
            loss_of(model, rows(rank, step)).backward()
            optimizer.step()
            batches = [rows(each, step) for each in range(3)]
            sent = reduce_dtype or param_dtype
            gradients = mean_gradients(reference, batches, param_dtype or FP32, sent, 3)
            assert_same(module.gain.grad, gradients.pop("gain"))
            follow(reference, gradients, module)

    run_ranks(3, run)


@pytest.mark.parametrize("views", [True, False])
def test_whole_gradients_are_sent_in_reduce_dtype_and_keep_their_own(views):
    def run(rank):
        reference, module = built(), built()
        model = isograd.DistributedDataParallel(
            module, reduce_dtype=BF16, gradient_as_bucket_view=views
        )
        for step, wrapper in enumerate([model, model, copy.deepcopy(model)]):
            wrapper.zero_grad()
            # In the second step, rank 2 has no gradient of its own.
            ranks = range(2 if step == 1 else 3)
            loss = loss_of(wrapper, rows(rank, step)) if rank in ranks else torch.zeros(())
            wrapper.track(loss).backward()
            expected = mean_gradients(reference, [rows(r, step) for r in ranks], FP32, BF16, 3)
            named = wrapper.module.named_parameters()
            assert_same({name: p.grad for name, p in named if p.requires_grad}, expected)

    run_ranks(3, run)


def test_no_sync_accumulates_in_reduce_dtype():
    def run(rank):
        reference, module = built(), built()
        model, optimizer = shard(module, param_dtype=BF16, reduce_dtype=FP32)
        with model.no_sync():
            for step in range(2):
                loss_of(model, rows(rank, step)).backward()
        loss_of(model, rows(rank, 2)).backward()
        optimizer.step()
        batches = [rows(each, step) for each in range(2) for step in range(3)]
        follow(reference, mean_gradients(reference, batches, BF16, FP32, 2), module)

    run_ranks(2, run)


def test_a_joined_rank_serves_the_others_and_all_skip_an_overflow():
    def run(rank):
        reference, module = built(), built()
        model, optimizer = shard(module, param_dtype=FP16, reduce_dtype=FP32)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2.0**-20)
        scaler.scale(torch.ones(()))
        with model.join():
            for step in range(2 if rank else 0):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, rows(rank, step))).backward()
                scaler.step(optimizer)
                scaler.update()
        assert scaler.get_scale() == 1
        follow(reference, mean_gradients(reference, [rows(1, 1)], FP16, FP32, 2), module)

    run_ranks(2, run)


def test_reading_and_editing_lose_no_bits():
    def run(rank):
        reference, module = built(), built()
        model, _ = shard(module, param_dtype=BF16)
        x = rows(rank)

        def check():
            assert_same(model(x), copy.deepcopy(reference).to(BF16)(x.to(BF16)))
            assert_same(module.state_dict(), reference.state_dict())
            assert {each.dtype for each in module.parameters()} == {FP32}

        check()
        reference = built(seed=1)
        module.load_state_dict(reference.state_dict())
        check()
        with torch.no_grad(), model.gathered():
            for each in (module, reference):
                each.blocks[1].weight.mul_(1 + 2**-12)
            if rank == 0:
                assert_same(model(x), reference(x))
        check()
        for each in (module, reference):
            each.state_dict()["head.weight"].add_(0.01)
        check()

    run_ranks(2, run)


def test_backward_has_the_dtype_of_its_forward():
    def run(rank):
        reference, module = built(), built()
        model, optimizer = shard(module, param_dtype=BF16, reduce_dtype=FP32)

        def backward(loss, dtype):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            follow(reference, mean_gradients(reference, [rows(0), rows(1)], dtype, FP32, 2), module)

        loss = loss_of(model, rows(rank))
        with model.gathered(), pytest.raises(isograd.UsageError, match="leave `gathered` before"):
            loss.backward()
        with model.gathered():
            loss = loss_of(model, rows(rank))
        backward(loss, FP32)
        loss = loss_of(model, rows(rank))
        module.state_dict()
        backward(loss, BF16)

    run_ranks(2, run)


def test_a_frozen_base_may_be_stored_in_16_bits():
    def run(rank):
        reference, module = built(), built()
        for each in (reference, module):
            each.blocks[1].requires_grad_(False).to(BF16)
        model, optimizer = shard(module, param_dtype=BF16)
        loss_of(model, rows(rank)).backward()
        optimizer.step()
        follow(reference, mean_gradients(reference, [rows(0), rows(1)], BF16, BF16, 2), module)

    run_ranks(2, run)


def test_an_edit_in_forward_changes_only_its_own_elements():
    def run(rank):
        module = built(Stack)
        weight = module["a"].weight.detach().clone()

        def clamp(layer, inputs):
            layer.weight.data.clamp_(max=1 / 16)

        module["a"].register_forward_pre_hook(clamp)
        model, _ = shard(module, module.children(), param_dtype=BF16)
        loss_of(model, rows(rank)).backward()
        expected = torch.where(weight.to(BF16) > 1 / 16, 1 / 16, weight)
        assert_same(module.state_dict()["a.weight"], expected)

    run_ranks(2, run)


def test_checkpoints_are_the_same_with_and_without_param_dtype(tmp_path):
    def run(rank):
        def make(seed, param_dtype):
            return shard(built(seed=seed), "auto", optim.AdamW, 1e-3, param_dtype=param_dtype)

        def train(model, optimizer):
            optimizer.zero_grad()
            loss_of(model, rows(rank)).backward()
            optimizer.step()

        first, plain, resumed = make(0, BF16), make(1, None), make(2, BF16)
        train(*first)
        # This leaves the units gathered in bfloat16.
        head = first[0].module.head
        torch.autograd.grad(loss_of(first[0], rows(rank)), head.bias, create_graph=True)
        assert head.bias.dtype == BF16
        for source, target in ((first, plain), (plain, resumed)):
            isograd.save(tmp_path, *source)
            isograd.load(tmp_path, *target)
            assert_same(target[0].state_dict(), source[0].state_dict())
        train(*first)
        train(*resumed)
        assert_same(resumed[0].state_dict(), first[0].state_dict())

    run_ranks(2, run)


def test_wrapping_again_changes_the_dtype():
    def run(rank):
        reference, module = built(), built()
        model, optimizer = shard(module, param_dtype=BF16)
        graphs = []  # They keep the parameters' accumulators alive.
        for dtype in (BF16, None, FP16):
            model = isograd.ShardedDataParallel(module, optimizer, "auto", param_dtype=dtype)
            optimizer.zero_grad()
            graphs.append(loss_of(model, rows(rank)))
            graphs[-1].backward()
            optimizer.step()
            used = dtype or FP32
            follow(reference, mean_gradients(reference, [rows(0), rows(1)], used, used, 2), module)

    run_ranks(2, run)


def test_floating_inputs_are_cast_and_other_objects_are_not_copied():
    @dataclasses.dataclass(frozen=True)
    class Fields:
        x: torch.Tensor

    class Cache:
        x = None

    class Recorder(nn.Sequential):
        def forward(self, x, *others, **keywords):
            self.seen = x, *others, *keywords.values()
            return self[0](x)

    def run(rank):
        module = Recorder(nn.Linear(WIDTH, WIDTH))
        # The outer unit has no parameters of its own.
        model, _ = shard(module, [module, module[0]], param_dtype=BF16)
        x, cache, log = rows(rank).requires_grad_(), Cache(), []
        cache.x = x
        model(x, x.long(), {"x": [x]}, cache, log, fields=Fields(x)).sum().backward()
        plain, integers, nested, same_cache, same_log, fields = module.seen
        assert {plain.dtype, nested["x"][0].dtype, fields.x.dtype} == {BF16}
        assert (integers.dtype, x.grad.dtype) == (torch.long, FP32)
        assert same_cache is cache
        assert same_log is log
        with model.gathered():
            assert model(x).dtype == FP32

    run_ranks(2, run)


def test_a_batch_norm_keeps_its_dtype():
    def run(rank):
        module = built(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)))
        reference = copy.deepcopy(module)
        reference[0].to(BF16)
        model, _ = shard(module, param_dtype=BF16)
        output = model(rows(rank))
        assert_same(output, reference(rows(rank).to(BF16)))
        output.sum().backward()

    run_ranks(2, run)


def test_verify_allows_for_the_dtypes_and_still_finds_a_fault():
    def run(rank):
        def verify(factor, **dtypes):
            def step(module):
                model, optimizer = shard(module, lr=1, **dtypes)
                (loss_of(model, rows(rank)) * factor).backward()
                return optimizer

            return isograd.verify(
                Net,
                lambda module, replica: loss_of(module, rows(replica)),
                step=step,
                optimizer=lambda parameters: optim.SGD(parameters, lr=1),
            )

        assert verify(1, param_dtype=BF16)
        assert verify(1, reduce_dtype=BF16)
        assert not verify(1.5, param_dtype=BF16)
        assert not verify(1.01)

    run_ranks(2, run)


def test_what_cannot_work_is_refused_and_changes_nothing():
    def run(rank):
        module = built()
        for units, options, message in [
            ((), {"param_dtype": BF16}, "gain would stay whole. Add the model itself"),
            (module.blocks, {"param_dtype": BF16}, "gain would stay whole"),
            ("auto", {"param_dtype": torch.int8}, "param_dtype is int8, but must be"),
            ("auto", {"reduce_dtype": torch.complex64}, "reduce_dtype is complex64"),
            ("auto", {"param_dtype": "bf16"}, "param_dtype takes a dtype"),
            ("auto", {"reduce_dtype": 16}, "reduce_dtype takes a dtype"),
        ]:
            with pytest.raises(isograd.UsageError, match=message):
                shard(module, units, **options)
        assert_same(list(module.parameters()), list(built().parameters()))

        model, _ = shard(module, [*module.blocks, module], param_dtype=BF16)
        hook = module.head.register_forward_hook(lambda *_: module.state_dict())
        with pytest.raises(isograd.UsageError, match="outside its calls"), torch.no_grad():
            model(rows(rank))
        hook.remove()
        loss_of(model, rows(rank)).backward()
        assert_same(module.state_dict(), built().state_dict())

        dist.barrier()
        with pytest.raises(isograd.MismatchError, match="param_dtype=bfloat16"):
            shard(built(), param_dtype=BF16 if rank else None)

    run_ranks(2, run)


class _MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def live_bytes():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _MallocInfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # In mapped blocks, and in the heap's.


def test_a_released_unit_leaves_no_16_bit_copy_behind():
    layers, width = 16, 512

    class Layers(nn.Sequential):
        def forward(self, x, reentrant):
            for layer in self:
                x = layer(x) if reentrant is None else checkpoint(layer, x, use_reentrant=reentrant)
            return x

    def copies_left(units, reentrant, param_dtype=None):
        """How many layers' worth of 16-bit weights are alive at the end of forward."""
        module = Layers(*(nn.Linear(width, width) for _ in range(layers)))
        model, _ = shard(module, units, param_dtype=param_dtype)
        x = torch.randn(2, width, requires_grad=True)
        for _ in range(2):  # The kernels make their own caches in the first step.
            before = live_bytes()
            with torch.autocast("cpu", BF16):
                loss = model(x, reentrant).sum()
                growth = live_bytes() - before
            loss.backward()
        return growth / (2 * width**2)

    def run(rank):
        assert copies_left((), reentrant=False) > layers - 1
        assert copies_left("auto", reentrant=None) > layers - 1
        # A prefetch may be under way.
        assert copies_left("auto", reentrant=False) < 3
        assert copies_left("auto", reentrant=True) < 3
        assert copies_left("auto", reentrant=None, param_dtype=BF16) < 3

    run_ranks(2, run)


def test_a_change_to_a_cast_argument_is_refused_until_the_caller_casts_it():
    class Collector(nn.Linear):
        def forward(self, features, cache):
            cache[0] = output = super().forward(features[0])
            features.append(output)
            return output

    def run(rank):
        module = Collector(4, 4)
        optimizer = isograd.ShardedOptimizer(module.parameters(), torch.optim.SGD)
        model = isograd.ShardedDataParallel(module, optimizer, "auto", param_dtype=torch.bfloat16)
        wide, narrow = torch.float32, torch.bfloat16
        for dtypes in ((wide, narrow), (narrow, wide), (narrow, narrow)):
            features, cache = [torch.ones(4, dtype=dtypes[0])], torch.zeros(1, 4, dtype=dtypes[1])
            refusal = pytest.raises(isograd.UsageError, match="cast the argument before the call")
            with torch.no_grad(), refusal if wide in dtypes else contextlib.nullcontext():
                model(features, cache)
        assert torch.equal(features[1], cache[0])

    run_ranks(2, run)
