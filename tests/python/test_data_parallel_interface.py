"""isograd.DistributedDataParallel keeps the interface of torch's class, and fails loudly."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer

import isograd
from isograd import DistributedDataParallel
from ranks import run_ranks
from twins import Layers, Twins, assert_equal_on_all_ranks, backward, batch


def test_takes_the_arguments_of_torchs_class():
    ours = inspect.signature(DistributedDataParallel).parameters
    assert set(inspect.signature(nn.parallel.DistributedDataParallel).parameters) <= set(ours)


def test_needless_flags_are_accepted_and_others_refused():
    def run(rank):
        Twins(find_unused_parameters=True, static_graph=True).train()
        DistributedDataParallel(Layers().requires_grad_(False))(batch(rank))
        for name in "device_ids", "mixed_precision", "delay_all_reduce_named_params":
            with pytest.raises(isograd.UsageError, match=name):
                DistributedDataParallel(Layers(), **{name: [0]})
        with pytest.raises(isograd.UsageError, match="lazy_bucket_allocation"):
            DistributedDataParallel(Layers(), lazy_bucket_allocation=True)
        model = DistributedDataParallel(Layers(), lazy_bucket_allocation=False)
        model.require_manual_backward_finalization = False
        with pytest.raises(isograd.UsageError, match="require_manual_backward_finalization"):
            model.require_manual_backward_finalization = True
        assert not model.should_finalize_after_backward
        with pytest.raises(ValueError, match="lazy parameters"):
            DistributedDataParallel(nn.LazyLinear(2))
        with pytest.raises(isograd.UsageError, match="whole number"):
            DistributedDataParallel(Layers()).count_samples(0.5)

    run_ranks(2, run)


def test_initial_state_and_ignored_tensors():
    def run(rank):
        def wrap(ignored=(), **options):
            module = nn.BatchNorm1d(4)
            for tensor in module.weight, module.bias, module.running_mean, module.running_var:
                tensor.detach().fill_(rank + 1)
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ignored)
            model = DistributedDataParallel(module, **options)
            own = [name for name, value in module.state_dict().items() if (value == 2).all()]
            return model, " ".join(own)

        model, own = wrap(["bias", "running_var"])
        (model(batch(rank)) * (rank + 1)).sum().backward()
        assert model.module.bias.grad.tolist() == [3 * (rank + 1)] * 4
        options = {}, {"broadcast_buffers": False}, {"init_sync": False}
        return [own, *(wrap(**option)[1] for option in options)]

    assert run_ranks(2, run)[1] == [
        "bias running_var",
        "",
        "running_mean running_var",
        "weight bias running_mean running_var",
    ]


@pytest.mark.parametrize("backend", ["isograd", "gloo"])
def test_works_on_a_subgroup(backend):
    def run(rank):
        group = dist.new_group([0, 2])
        if rank != 1:
            model = DistributedDataParallel(nn.Linear(1, 1), process_group=group)
            model(torch.tensor([float(rank)])).backward()
            assert model.module.weight.grad.item() == 1
        dist.barrier()

    run_ranks(3, run, backend=backend)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="This torch has no torch.jit.trace.")
def test_a_script_module_can_be_wrapped():
    def run(rank):
        model = DistributedDataParallel(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)))
        model(torch.tensor([2.0 * rank])).backward()
        assert model.module.weight.grad.item() == 1

    run_ranks(2, run)


def test_copies_are_independent_and_one_rank_can_make_them():
    def run(rank):
        twins = Twins()
        twins.train()
        if rank == 0:
            average = copy.deepcopy(twins.model)
            before = average(batch(0))
        twins.train()
        if rank == 0:
            assert torch.equal(average(batch(0)), before)
        twins.model = pickle.loads(pickle.dumps(twins.model))
        twins.train()
        twins.model = copy.deepcopy(twins.model)
        twins.train()

    run_ranks(2, run)


def test_a_dropped_wrapper_leaves_an_ordinary_module():
    def run(rank):
        module = Layers()
        module.__dict__["owner"] = DistributedDataParallel(module)
        backward(module.owner, rank)
        reference = weakref.ref(module)
        del module
        gc.collect()
        assert reference() is None

        module = DistributedDataParallel(Layers()).module
        if rank == 0:
            backward(module, rank)
        dist.barrier()

    run_ranks(2, run)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("by_all_ranks", [True, False])
def test_join_ends_with_the_weights_of_one_process(accumulation, by_all_ranks):
    batches = [5, 6]

    def run(rank):
        twins = Twins()
        optimizer = torch.optim.SGD(twins.model.parameters(), lr=0.1)
        with twins.model.join(divide_by_initial_world_size=by_all_ranks):
            for step in range(batches[rank]):
                last = (step + 1) % accumulation == 0
                twins.model.require_backward_grad_sync = last
                backward(twins.model, rank, step)
                if last:
                    optimizer.step()
                    optimizer.zero_grad()
        assert all(parameter.grad is None for parameter in twins.model.parameters())

        optimizer = torch.optim.SGD(twins.reference.parameters(), lr=0.1)
        for first in range(0, 6, accumulation):

            def work(model, rank, first=first):
                for step in range(first, min(first + accumulation, batches[rank])):
                    backward(model, rank, step)

            twins.run_reference(work, 2 if by_all_ranks or first < 5 else 1)
            optimizer.step()
        torch.testing.assert_close(twins.model.module.state_dict(), twins.reference.state_dict())
        assert_equal_on_all_ranks(twins.model)

    run_ranks(2, run)


def test_join_works_with_zero_and_can_throw_instead():
    def run(rank):
        model = DistributedDataParallel(Layers())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        with Join([model, optimizer]):
            for step in range(2 + rank):
                optimizer.zero_grad()
                backward(model, rank, step)
                optimizer.step()
        assert_equal_on_all_ranks(model)

        with pytest.raises(RuntimeError, match="exhausted"):  # noqa: SIM117
            with model.join(throw_on_early_termination=True):
                for step in range(1 + rank):
                    backward(model, rank, step)

    run_ranks(2, run)


def test_an_extra_batch_without_join_is_an_error():
    def run(rank):
        model = DistributedDataParallel(Layers())
        with pytest.raises(isograd.MismatchError, match=r"rank 0 is in barrier.*backward"):
            for step in range(1 + rank):
                backward(model, rank, step)
            dist.barrier()

    run_ranks(2, run)


def test_different_models_are_an_error():
    def run(rank):
        with pytest.raises(isograd.MismatchError, match=r"weight as float32 \[2, 4\]"):
            DistributedDataParallel(nn.Linear(4, 1 + rank))

    run_ranks(2, run)


def test_a_backward_that_throws_can_be_tried_again():
    def run(rank):
        twins = Twins()
        twins.train()
        x = batch(rank).requires_grad_()
        if rank == 1:
            x.register_hook(lambda gradient: 1 / 0)
        with pytest.raises(ZeroDivisionError if rank == 1 else isograd.StepAbortedError):
            twins.model(x).sum().backward()
        dist.barrier()
        twins.train()

    run_ranks(2, run)


@pytest.mark.parametrize("backend", ["isograd", "gloo"])
def test_torchs_hooks_give_what_they_give_in_torch(backend):
    def run(rank):
        def power_sgd():
            state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
            return state, powerSGD_hook.powerSGD_hook

        for make in (
            lambda: (None, default_hooks.allreduce_hook),
            lambda: (None, default_hooks.fp16_compress_hook),
            power_sgd,
        ):
            gradients = []
            for wrapper in DistributedDataParallel, nn.parallel.DistributedDataParallel:
                torch.manual_seed(0)
                model = wrapper(Layers("a"))
                model.register_comm_hook(*make())
                for step in range(4):
                    model.zero_grad()
                    backward(model, rank, step, "a")
                gradients.append([parameter.grad for parameter in model.parameters()])
            torch.testing.assert_close(*gradients)

    run_ranks(2, run, backend=backend)


def test_a_hook_runs_once_per_bucket_and_excludes_counting():
    def run(rank):
        def hook(calls, bucket):
            calls.append((bucket.index(), bucket.is_last(), len(bucket.parameters())))
            future = torch.futures.Future()
            future.set_result(torch.full_like(bucket.buffer(), 7))
            return future

        calls = []
        model = DistributedDataParallel(Layers("ab"), bucket_cap_mb=128 / 2**20)
        model.register_comm_hook(calls, hook)
        for _ in range(2):
            backward(model, rank, 0, "aba")
        assert calls == [(0, False, 2), (1, True, 2)] * 2
        assert all((parameter.grad == 7).all() for parameter in model.parameters())
        with pytest.raises(isograd.UsageError, match="count_samples"):
            model.count_samples(1)

        model = DistributedDataParallel(Layers())
        model.count_samples(1)
        with pytest.raises(isograd.UsageError, match="count_samples"):
            model.register_comm_hook(calls, hook)

    run_ranks(2, run)


def test_loader_workers_leave_training_unharmed():
    def run(rank):
        twins = Twins()
        twins.train()
        misuse = torch.utils.data.DataLoader(
            range(1), num_workers=1, collate_fn=lambda rows: backward(twins.model, 9)
        )
        with pytest.raises(RuntimeError, match="forked process"):
            list(misuse)
        twins.compare()
        for _ in range(2):
            loader = torch.utils.data.DataLoader(range(4), None, num_workers=4)
            for step in loader:
                twins.step(lambda model, r, step=step: backward(model, r, step))

    run_ranks(2, run)


def test_the_sampler_counts_each_sample_once():
    def run(rank):
        sampler = isograd.DistributedSampler(range(5))
        epochs = []
        for epoch in range(4):
            sampler.set_epoch(epoch)
            epochs.append(
                [int(index) for index in torch.utils.data.DataLoader(range(5), 1, False, sampler)]
            )
            assert len(epochs[-1]) == len(sampler) == 3 - rank
        return epochs

    epochs = [first + second for first, second in zip(*run_ranks(2, run), strict=True)]
    assert all(sorted(epoch) == [0, 1, 2, 3, 4] for epoch in epochs)
    assert len(set(map(tuple, epochs))) > 1
