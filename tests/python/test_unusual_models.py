"""Models that torch's DistributedDataParallel trains, although their tensors or losses are odd."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform

import isograd
from isograd import DistributedDataParallel
from ranks import run_ranks
from twins import Layers, Twins, backward, batch


def mlp(middle=lambda: nn.Linear(4, 4), seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), middle(), nn.Tanh(), nn.Linear(4, 4))


def wrap(level, module, **options):
    if level == 0:
        optimizer = torch.optim.SGD(module.parameters(), lr=0.3)
        return DistributedDataParallel(module, **options), optimizer
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = isograd.ShardedOptimizer(trained, torch.optim.SGD, lr=0.3)
    return isograd.ShardedDataParallel(
        module, optimizer, module[::2] if level == 3 else ()
    ), optimizer


def mean_square(model, x):
    return model(x).square().mean()


def train_like_one_process(model, optimizer, reference, loss=mean_square):
    """`reference` sees the batches of all ranks as one."""
    rank, size = model.process_group.rank(), model.process_group.size()
    plain = torch.optim.SGD(reference.parameters(), lr=0.3)
    for step in range(3):
        whole = torch.cat([batch(each, step) for each in range(size)])
        for each, update, x in (model, optimizer, batch(rank, step)), (reference, plain, whole):
            update.zero_grad()
            loss(each, x).backward()
            update.step()
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(batch(9)), reference.eval()(batch(9)))


class Quantised(torch.Tensor):
    """Like torchao's NF4 weights, it has no memory of its own and few operators."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        assert operator is torch.ops.aten.detach.default, operator
        return cls(args[0].codes, args[0].scale)


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        base, mixer = (Quantised(torch.randint(9, (4, 4)).char(), torch.rand(()) / 9) for _ in "ab")
        self.base = nn.Parameter(base, requires_grad=False)
        self.register_buffer("mixer", mixer)
        self.adapter = nn.Linear(4, 4)

    def forward(self, x):
        weight = self.base.codes * self.base.scale - self.mixer.codes * self.mixer.scale
        return self.adapter(x) @ weight


def frozen_subclasses_get_the_values_of_rank_0(rank):
    for level in 0, 2, 3:
        train_like_one_process(*wrap(level, mlp(Adapted, seed=rank)), mlp(Adapted))
    with pytest.raises(isograd.UsageError, match="parameter base, got a tensor subclass"):
        DistributedDataParallel(Adapted().requires_grad_())


class Hiding(Layers):
    """Has the weight of `b` as a parameter only while its forward runs."""

    def forward(self, x, route):
        self.b.weight = self.hidden.pop() if hasattr(self, "hidden") else self.b.weight
        output = super().forward(x, route)
        self.hidden = [self.b.weight]
        del self.b.weight
        return output


def parameters_that_leave_their_module_are_averaged(rank):
    twins = Twins(Hiding)
    for step in range(3):
        twins.step(lambda model, r, step=step: backward(model, r, step))
        own, twin = twins.model.module.hidden[0], twins.reference.hidden[0]
        torch.testing.assert_close(own.grad, twin.grad / 3)
        own.grad = twin.grad = None

    # The parameters of a module that is replaced are not kept.
    twins = Twins()
    twins.train()
    old = weakref.ref(twins.model.module.b.weight)
    twins.change(lambda module: module.update({"b": nn.Identity()}))
    twins.train()
    assert old() is None


class Cached(nn.Module):
    def __init__(self, length=None):
        super().__init__()
        self.register_buffer("mask", length and torch.ones(length, length).tril(), persistent=False)
        self.register_buffer("noise", torch.rand(4), persistent=False)

    def forward(self, x):
        if self.mask is None or len(self.mask) < len(x):
            self.mask = torch.ones(len(x), len(x)).tril()
        return self.mask[: len(x), : len(x)] @ x + self.noise


def non_persistent_buffers_may_differ_in_size(rank):
    twins = Twins(lambda: nn.Sequential(nn.Linear(4, 4), Cached(rank or None)))
    for step in range(3):
        twins.step(lambda model, r, n=step: model(batch(r, n, (1 + n * r, 4))).sum().backward())
    # One that is equally large everywhere is still broadcast.
    cached = twins.model.module[1]
    cached.noise += rank
    with twins.model.join():
        for _ in range(1 + rank):
            twins.model(batch(rank, 0, (1, 4))).sum().backward()
    assert torch.equal(cached.noise, twins.reference[1].noise)
    assert len(cached.mask) == 1 + 2 * rank


def losses_may_communicate(rank):
    def contrastive(model, x):
        own = model(x)
        is_wrapped = isinstance(model, DistributedDataParallel)
        everyone, first = (torch.cat(all_gather(own)), rank * len(x)) if is_wrapped else (own, 0)
        scores = own @ everyone.roll(1, 1).T
        return nn.functional.cross_entropy(scores, first + torch.arange(len(x)))

    for level in 0, 3:
        train_like_one_process(*wrap(level, mlp()), mlp(), contrastive)

    def penalty(model, x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).tanh().sum(), x, create_graph=True)
        return slope.square().mean()

    reference = mlp(lambda: nn.BatchNorm1d(4))
    module = isograd.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(reference))
    train_like_one_process(*wrap(0, module), reference, penalty)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_unusual_models_equal_one_process():
    def run(rank):
        frozen_subclasses_get_the_values_of_rank_0(rank)
        parameters_that_leave_their_module_are_averaged(rank)
        non_persistent_buffers_may_differ_in_size(rank)
        losses_may_communicate(rank)

    run_ranks(3, run)


def test_torchs_tensor_parallel_is_followed_and_its_dtensors_are_refused():
    def run(_):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        group = mesh["data"].get_group()

        def split():
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            return parallelize_module(mlp(), mesh["tensor"], plan)

        module = split()
        _pre_dp_module_transform(module)
        train_like_one_process(*wrap(0, module, process_group=group), mlp())

        for module in split(), split().requires_grad_(False):
            with pytest.raises(isograd.UsageError, match=r"0\.weight is a DTensor.*same slices"):
                DistributedDataParallel(module, device_mesh=mesh["tensor"])
        module = split()
        # The last layer is on another mesh than the others, so it needs a call of its own.
        for part in module[4], module:
            fully_shard(part, mesh=mesh["data"])
        module.process_group = group
        train_like_one_process(module, torch.optim.SGD(module.parameters(), lr=0.3), mlp())

    run_ranks(4, run)
