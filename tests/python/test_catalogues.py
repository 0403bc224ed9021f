"""torch's catalogues of sample optimizers and modules, against one process.

An entry trains at levels 0 to 3 in a seeded order. Each level resumes from the checkpoint of the
one before, and levels 2 and 3 then start from the meta device. By default a sample runs.

pytest tests/python/test_catalogues.py --catalogues all
"""

import copy
import functools
import importlib
import random
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.utils import _pytree

import isograd
from ranks import run_ranks

RANKS = 2
DEFAULT_MODULE_CLASSES = 12


def catalogue(name):
    # The import would forbid later tests to set torch's backend flags.
    with mock.patch("torch.backends.disable_global_flags"):
        return importlib.import_module(f"torch.testing._internal.common_{name}")


def sample(entries, seed, option):
    """Pairs of an index and an entry."""
    pairs = list(enumerate(entries))
    count = len(pairs) if option == "all" else min(int(option or 1), len(pairs))
    return random.Random(seed).sample(pairs, count)


def check_all(checks, deadline):
    """Runs the named checks in one job, and reports all that fail."""

    def run(rank):
        warnings.simplefilter("ignore")
        failures = []
        for name, check in checks.items():
            try:
                check()
            except (isograd.PeerError, isograd.MismatchError, isograd.TimeoutError) as error:
                return [*failures, f"{name} ended the job: {error}"]
            except Exception as error:
                failures.append(f"{name}: {error!r}")
        return failures

    failures = sorted(
        {line for lines in run_ranks(RANKS, run, deadline=deadline) for line in lines}
    )
    assert not failures, f"Of {len(checks)} entries:\n" + "\n".join(failures)


class Net(nn.Module):
    """Weights the outputs of `inner` by rank, so that equal inputs give different gradients."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        # Some modules have no parameters.
        self.scale = nn.Parameter(torch.ones(1, 1))

    def reset_parameters(self):
        nn.init.ones_(self.scale)

    def forward(self, inputs, ranks):
        arguments, keywords = copy.deepcopy(inputs)
        torch.manual_seed(1)
        leaves = _pytree.tree_leaves(self.inner(*arguments, **keywords))
        flat = torch.cat([t.flatten() for t in leaves if t is not None and t.is_floating_point()])
        weights = sum((torch.arange(len(flat)).double() + rank).sin() for rank in ranks) / len(
            ranks
        )
        # Some samples give NaN in one process too. A bounded, gentle loss keeps rounding small.
        return (self.scale.sin() * flat.nan_to_num().sin() * weights).sum() / (1 + len(flat)) ** 0.5


def wrap(level, net, kind, options, trained):
    options = copy.deepcopy(options)
    if level == 0:
        return isograd.DistributedDataParallel(net), kind(trained(net), **options)
    optimizer = isograd.ShardedOptimizer(trained(net), kind, **options)
    if level == 1:
        return isograd.DistributedDataParallel(net), optimizer
    return isograd.ShardedDataParallel(net, optimizer, [net.inner] * (level == 3)), optimizer


def train(model, optimizer, inputs, ranks):
    def closure():
        optimizer.zero_grad()
        if not isinstance(optimizer, optim.LBFGS):
            return model(inputs, ranks).backward()
        # LBFGS magnifies any rounding, so one process adds the ranks' terms in the same order.
        losses = [model(inputs, [rank]) / len(ranks) for rank in ranks]
        for loss in losses:
            loss.backward()
        total = sum(losses).detach()
        if len(ranks) < RANKS:
            dist.all_reduce(total := total / RANKS)
        return total

    optimizer.step(closure)


def follow_one_process(build, inputs, levels, path, kind, options, trained=nn.Module.parameters):
    """`build(device)` returns the module, the same each time."""
    reference = Net(build("cpu")).double()
    plain = kind(trained(reference), **copy.deepcopy(options))
    for phase, level in enumerate(levels):
        net = Net(build("meta" if phase > 0 and level >= 2 else "cpu")).double()
        model, optimizer = wrap(level, net, kind, options, trained)
        if phase > 0:
            isograd.load(path, model, optimizer)
        for _ in range(2):
            train(model, optimizer, inputs, [dist.get_rank()])
            train(reference, plain, inputs, range(RANKS))
        torch.testing.assert_close(
            net.state_dict(),
            reference.state_dict(),
            rtol=1e-6,
            atol=1e-6,
            msg=lambda text, level=level: f"At level {level}: {text}",
        )
        if phase < len(levels) - 1:
            isograd.save(path, model, optimizer)


def shuffled_levels(name):
    return random.Random(name).sample(range(4), 4)


def check_optimizer(name, kind, options, path):
    sparse = kind is optim.SparseAdam

    def build(device):
        torch.manual_seed(0)
        with torch.device(device):
            # The first weight is large enough to have a range on both ranks.
            first = nn.Embedding(700, 6, sparse=sparse)
            return nn.Sequential(first, nn.Linear(6, 3, bias=False))

    def trained(net):
        return net.inner[0].parameters() if sparse else net.parameters()

    # These are the refusals that the manual lists.
    levels, refused, word = shuffled_levels(name), [], ""
    if options.get("differentiable"):
        # In one process too, such a step cannot update a model's parameters.
        levels, refused, word = [], [1, 2, 3], "differentiated"
    elif kind is optim.LBFGS:
        levels, refused, word = [0, 0], [1, 2, 3], "needs all parameters"
    elif sparse:
        levels, refused, word = [0, 1, 0], [2, 3], "sparse gradients"
    for level in refused:
        with pytest.raises(isograd.UsageError, match=word):
            wrap(level, Net(build("cpu")), kind, options, trained)
    inputs = [torch.tensor([0, 5, 350, 699])], {}
    follow_one_process(build, inputs, levels, path, kind, options, trained)


def test_optimizers(pytestconfig, tmp_path):
    option, checks = pytestconfig.getoption("catalogues"), {}
    optimizers = catalogue("optimizers")
    for info in optimizers.optim_db:
        entries = optimizers._get_optim_inputs_including_global_cliquey_kwargs(
            "cpu", torch.float64, info, skip=() if option else ("differentiable",)
        )
        for index, entry in sample(entries, info.name, option):
            name = f"{info.name} {index} ({entry.desc})"
            checks[name] = functools.partial(
                check_optimizer, name, info.optim_cls, entry.kwargs, tmp_path / "saved"
            )
    check_all(checks, deadline=60 + len(checks))


def check_module(name, info, entry, path):
    inputs = entry.forward_input.args, entry.forward_input.kwargs
    given = entry.constructor_input.args, entry.constructor_input.kwargs

    def construct(device):
        arguments, keywords = copy.deepcopy(given)
        torch.manual_seed(0)
        with torch.device(device):
            return info.module_cls(*arguments, **keywords)

    def run_once(device):
        module = construct("cpu").double()
        module(*copy.deepcopy(inputs[0]), **inputs[1])
        return module

    sgd = optim.SGD, {"lr": 0.02, "momentum": 0.5}
    follow_one_process(
        run_once if info.is_lazy else construct, inputs, shuffled_levels(name), path, *sgd
    )
    if info.is_lazy:
        return
    net = Net(construct("meta"))
    torch.manual_seed(0)
    wrap(3, net, *sgd, nn.Module.parameters)
    # A Transformer draws its random numbers in another order.
    if info.module_cls is not nn.Transformer:
        expected = construct("cpu").state_dict()
        torch.testing.assert_close(net.inner.state_dict(), expected, rtol=0, atol=0)


def test_modules(pytestconfig, tmp_path):
    option, checks = pytestconfig.getoption("catalogues"), {}
    infos = catalogue("modules").module_db
    for info in infos if option else random.Random(0).sample(infos, DEFAULT_MODULE_CLASSES):
        torch.manual_seed(0)
        entries = info.module_inputs_func(
            info, device="cpu", dtype=torch.float64, requires_grad=False, training=True
        )
        for index, entry in sample(entries, info.name, option):
            name = f"{info.name} {index} ({entry.desc})"
            checks[name] = functools.partial(check_module, name, info, entry, tmp_path / "saved")
    check_all(checks, deadline=60 + len(checks))
