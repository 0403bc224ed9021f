"""What an error, a warning or the manual recommends gives the right result.

These are the remedies that the tests of their own subjects do not follow.
"""

import copy
import pickle
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms.join import Join
from torch.testing import assert_close

import isograd
from isograd import (
    DistributedDataParallel,
    ShardedOptimizer,
    dist_autograd,
    rpc,
)
from ranks import run_ranks
from sharded import ShardedTwins, Stack, every_level, loss_of, wrap
from twins import Twins, batch
from workers import run_caller

mse = nn.functional.mse_loss


def refused(message):
    return pytest.raises(isograd.UsageError, match=message)


def start_afresh(twins, level):
    twins.optimizer = ShardedOptimizer(twins.module.parameters(), optim.SGD, lr=0.1)
    twins.plain = optim.SGD(twins.reference.parameters(), lr=0.1)
    twins.model = wrap(twins.module, twins.optimizer, level)


def test_refused_collectives_work_in_another_form():
    def run(rank):
        own = torch.tensor([1.0, 2, 3]) + 3 * rank
        with refused("Multiply the tensor, and then use SUM"):
            dist.all_reduce(own, dist._make_nccl_premul_sum(2.0))
        dist.all_reduce(doubled := own * 2)
        assert doubled.tolist() == [10, 14, 18]

        sparse = own.to_sparse()
        with refused("Use a dense tensor"):
            dist.all_reduce(sparse, dist.ReduceOp.MAX)
        dist.all_reduce(dense := sparse.to_dense(), dist.ReduceOp.MAX)
        assert dense.tolist() == [4, 5, 6]

        flags = torch.tensor([rank == 0, True])
        with refused("Convert the tensor"):
            dist.all_reduce(flags, dist.ReduceOp.AVG)
        dist.all_reduce(shares := flags.float(), dist.ReduceOp.AVG)
        assert shares.tolist() == [0.5, 1]

        expanded = own.expand(2, 3)
        with refused("Clone it first"):
            dist.all_reduce(expanded)
        dist.all_reduce(clone := expanded.clone())
        assert clone.tolist() == [[5, 7, 9]] * 2

        with refused("Give the splits"):
            dist.all_to_all_single(torch.empty(3), own)
        received = torch.empty(2 + 2 * rank)
        dist.all_to_all_single(received, own, [1 + rank] * 2, [1, 2])
        assert received.tolist() == [[1, 4], [2, 3, 5, 6]][rank]

    run_ranks(2, run)


def test_wrappers_that_would_share_a_parameter_are_destroyed_or_merged():
    def run(rank):
        twins = Twins()
        module = twins.model.module
        with refused("Destroy that wrapper first, or wrap one module that holds both"):
            DistributedDataParallel(nn.ModuleDict({"a": module["a"]}))
        twins.model = None
        part = DistributedDataParallel(module["a"])
        (part(batch(rank)).sum() * rank).backward()
        assert module["a"].bias.grad.tolist() == [1.5] * 4

        twins.model = DistributedDataParallel(module)
        twins.train()

    run_ranks(2, run)


def test_buffers_that_come_to_differ_need_broadcast_buffers_off():
    def run(rank):
        def train(**options):
            twins = Twins(**options)
            twins.model.module.seen = nn.Buffer(torch.full((rank + 1,), rank))
            twins.train()
            return twins.model.module.seen.tolist()

        assert train(broadcast_buffers=False) == [rank] * (rank + 1)
        with pytest.raises(isograd.MismatchError, match="Turn broadcast_buffers off"):
            train()

    run_ranks(2, run)


def test_empty_batches_keep_a_stateful_optimizer_in_step():
    def run(rank):
        twins = Twins()
        ours, plain = (optim.Adam(m.parameters(), eps=1e-3) for m in (twins.model, twins.reference))
        for step, counts in enumerate([(3, 3), (3, 0), (2, 0), (3, 1)]):
            batches = [batch(each, step, (count, 4)) for each, count in enumerate(counts)]
            twins.model.count_samples(counts[rank])
            twins.model(batches[rank]).square().sum().backward()
            (twins.reference(torch.cat(batches)).square().sum() / sum(counts)).backward()
            for optimizer in ours, plain:
                optimizer.step()
                optimizer.zero_grad()
        assert_close(twins.model.module.state_dict(), twins.reference.state_dict())

    run_ranks(2, run)


def test_the_module_is_pickled_and_compiled_in_place_of_its_wrapper():
    def run(rank):
        twins = Twins(process_group=dist.new_group())
        twins.exact = False
        twins.train()
        with refused("Save its `module`"):
            pickle.dumps(twins.model)
        module = pickle.loads(pickle.dumps(twins.model.module))
        module.compile(backend="eager", fullgraph=True)
        twins.model = DistributedDataParallel(module)
        twins.train()

    run_ranks(2, run)


@every_level
def test_the_others_wait_after_an_exception_outside_the_wrapper(level):
    def run(rank):
        twins = ShardedTwins(level)

        def work(model, own):
            loss = loss_of(model, own, twins.steps)
            # Rank 1 cannot use that loss, as if its own code had thrown.
            if own == 0:
                loss.backward()
            elif level < 3:
                loss_of(model, own, 9).backward()
            elif model is twins.model:
                model.track(torch.zeros(())).backward()

        twins.train(3, work)
        twins.train(1)

    run_ranks(2, run)


def test_scaled_float16_gradients_are_clipped_to_a_scaled_norm():
    def run(rank):
        module = nn.Embedding(1, 2, _weight=torch.zeros(1, 2, dtype=torch.float16))
        optimizer = ShardedOptimizer(module.parameters(), optim.SGD, lr=1)
        model = DistributedDataParallel(module)
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        scaler.scale((model(torch.tensor(0)) * torch.tensor([6, 8]) * rank).sum()).backward()
        with pytest.raises(ValueError, match="unscale FP16"):
            scaler.unscale_(optimizer)
        assert optimizer.clip_grad_norm(2.5 * scaler.get_scale()) == 5 * 64
        scaler.step(optimizer)
        assert module.weight.tolist() == [[-1.5, -2]]

    run_ranks(2, run)


def test_an_optimizer_that_clips_runs_unsharded_or_leaves_that_to_clip_grad_norm():
    class Clipping(optim.SGD):
        def __init__(self, params, max_norm=None):
            super().__init__(params, lr=0.1)
            self.max_norm = max_norm

        def step(self):
            if self.max_norm:
                nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.max_norm)
            super().step()

    def run(rank):
        with refused("plain data parallel, or turn off what couples them"):
            ShardedTwins(2, Stack, Clipping, max_norm=0.1)
        twins = ShardedTwins(2, Stack, Clipping)
        twins.plain.max_norm = 0.1
        twins.backward()
        assert twins.optimizer.clip_grad_norm(0.1) > 0.2
        twins.update()

        twins.optimizer.zero_grad()
        twins.model = DistributedDataParallel(twins.module)
        twins.optimizer = Clipping(twins.module.parameters(), 0.1)
        twins.train(2)

    run_ranks(2, run)


@every_level
@pytest.mark.parametrize("adds_a_group", [False, True])
def test_more_parameters_need_another_group_or_optimizer(level, adds_a_group):
    def run(rank):
        twins = ShardedTwins(level, Stack, optim.SGD, lambda m: m["a"].parameters(), lr=0.1)
        twins.train(1)
        extra = twins.module["b"].weight
        twins.optimizer.param_groups[0]["params"].append(extra)
        with refused("Use add_param_group, or make a new optimizer"):
            twins.optimizer.step()
        if adds_a_group:
            twins.optimizer.param_groups[0]["params"].pop()
            twins.optimizer.add_param_group({"params": [extra]})
            twins.plain.add_param_group({"params": [twins.reference["b"].weight]})
        else:
            start_afresh(twins, level)
        twins.train(2)

    run_ranks(2, run)


@pytest.mark.parametrize("first_use", ["step", "backward"])
def test_gradients_of_another_optimizer_need_a_new_wrapper_and_zero_grad(first_use):
    def run(rank):
        twins = ShardedTwins(2)
        twins.backward()
        # Another order gives the ranks other ranges.
        twins.optimizer = ShardedOptimizer([*twins.module.parameters()][::-1], optim.SGD, lr=0.1)
        twins.plain = optim.SGD(twins.reference.parameters(), lr=0.1)
        if first_use == "step":
            with refused("Give the parallel model this one"):
                twins.optimizer.step()
        twins.model = wrap(twins.module, twins.optimizer, 2)
        if first_use == "backward":
            with refused("Call zero_grad first"):
                loss_of(twins.model, rank).backward()
        twins.train(2)

    run_ranks(2, run)


def test_sharded_weights_need_an_optimizer_on_their_group():
    def run(rank):
        twins = ShardedTwins(3)
        alone, _ = dist.new_subgroups(1)
        with refused("Use one group for both"):
            ShardedOptimizer(twins.module.parameters(), optim.SGD, alone)
        start_afresh(twins, 3)
        twins.train(2)

    run_ranks(2, run)


def test_a_joined_rank_is_given_the_state_of_two_schedulers_of_one_class():
    def run(rank):
        twins = ShardedTwins(2)
        ours, plain = (
            [optim.lr_scheduler.StepLR(optimizer, period, 0.5) for period in (2, 3)]
            for optimizer in (twins.optimizer, twins.plain)
        )
        for counts in (3, 1), (3, 3):
            with Join([twins.model, twins.optimizer]):
                for step in range(counts[rank]):
                    twins.optimizer.zero_grad()
                    loss_of(twins.model, rank, step).backward()
                    for each in twins.optimizer, *ours:
                        each.step()
            dist.broadcast_object_list(states := [each.state_dict() for each in ours])
            for scheduler, state in zip(ours, states, strict=True):
                scheduler.load_state_dict(state)

            for step in range(3):
                twins.plain.zero_grad()
                running = [other for other in range(2) if step < counts[other]]
                sum(loss_of(twins.reference, other, step) / 2 for other in running).backward()
                for each in twins.plain, *plain:
                    each.step()
            twins.compare()

    run_ranks(2, run)


def test_a_tied_weight_with_other_settings_on_each_stage_is_transmitted():
    def run(rank):
        torch.manual_seed(0)
        model, x = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in "ab")), batch(0)
        model[1].weight = model[0].weight
        reference = copy.deepcopy(model)

        def train(shared):
            pipeline = isograd.Pipeline(copy.deepcopy(model), mse, shared=shared)
            optimizer = optim.SGD([{"params": list(pipeline.parameters())}], lr=0.1 + rank)
            for _ in range(3):
                optimizer.zero_grad()
                pipeline.forward_backward(x, x)
                optimizer.step()
            return pipeline.evaluate(x, x)

        for _ in range(3):
            reference.zero_grad()
            mse(reference(x), x).backward()
            optim.SGD(reference.parameters(), lr=0.1).step()
        assert_close(train("transmit"), mse(reference(x), x))
        with pytest.raises(isograd.MismatchError, match='use shared="transmit"'):
            train("replicate")

    run_ranks(2, run)


def test_a_pipeline_is_converted_first_clips_itself_and_is_saved_with_equal_groups(tmp_path):
    def run(rank):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4)), batch(0).double()
        with refused("Convert the model first, and pass a device"):
            isograd.Pipeline(copy.deepcopy(model), mse).double()
        reference, loaded = (copy.deepcopy(model).double() for _ in range(2))
        pipeline = isograd.Pipeline(model.double(), mse, device="cpu")

        def groups(module):
            return [{"params": [p for p in module.parameters() if p.dim() == n]} for n in (2, 1)]

        optimizer = ShardedOptimizer(groups(pipeline), optim.SGD, pipeline.data_group, lr=1)
        pipeline.forward_backward(x, x)
        with refused("Use the pipeline's clip_grad_norm"):
            optimizer.clip_grad_norm(0.1)
        mse(reference(x), x).backward()
        expected = nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        assert float(pipeline.clip_grad_norm(0.1)) == pytest.approx(expected.item())
        optimizer.step()
        optim.SGD(reference.parameters(), lr=1).step()

        with refused("Use isograd.save"):
            copy.deepcopy(pipeline)
        unequal = optim.SGD([group for group in groups(pipeline) if group["params"]])
        with refused("Give every stage the same groups"):
            isograd.save(tmp_path, pipeline, unequal)
        isograd.save(tmp_path, pipeline, optimizer)
        isograd.load(tmp_path, loaded, optim.SGD(groups(loaded)))
        assert_close(loaded.state_dict(), reference.state_dict())

    run_ranks(2, run)


def test_a_model_that_cannot_be_traced_runs_as_a_list_of_layers():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            # A plain list, because a model with repeated blocks needs no tracing.
            self.layers = self.first, self.second = [nn.Linear(4, 4), nn.Linear(4, 4)]

        def forward(self, x):
            if x.isnan().any():
                raise ValueError
            return self.layers[1](self.layers[0](x))

    def run(rank):
        model, reference, x = Branching(), Branching(), batch(0)
        with refused("give Pipeline a list of the model's layers"):
            isograd.Pipeline(model, mse)
        isograd.Pipeline(model.layers, mse).forward_backward(x, x)
        mse(reference(x), x).backward()
        assert_close(model.layers[rank].weight.grad, reference.layers[rank].weight.grad)

    run_ranks(2, run)


def test_a_state_dict_with_copies_is_saved_as_extra(tmp_path):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    saved._register_state_dict_hook(lambda _, state, *rest: state.update(bias=saved.bias.clone()))
    with refused("save the state_dict as extra"):
        isograd.save(tmp_path, saved)
    isograd.save(tmp_path, extra=saved.state_dict())
    model.load_state_dict(isograd.load(tmp_path))
    assert_close(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("argument", ["extra", "rank_state"])
def test_a_value_too_large_for_json_is_saved_as_a_tensor(tmp_path, argument):
    bulk = bytearray(b"x" * (64 << 20))
    with refused("Put the bulk of .* in tensors"):
        isograd.save(tmp_path, **{argument: bulk.decode()})
    isograd.save(tmp_path, **{argument: torch.frombuffer(bulk, dtype=torch.uint8)})
    loaded = (
        isograd.load(tmp_path) if argument == "extra" else isograd.load_rank_states(tmp_path)[0]
    )
    assert loaded.numpy().tobytes() == bulk


def test_a_dtype_that_cannot_be_exported_is_loaded(tmp_path):
    saved, model = (nn.Linear(2, 2, dtype=torch.complex128) for _ in range(2))
    isograd.save(tmp_path / "saved", saved)
    command = ["isograd", "export", tmp_path / "saved", tmp_path / "export"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert "Load the checkpoint into the model instead" in result.stderr
    isograd.load(tmp_path / "saved", model)
    assert_close(model.state_dict(), saved.state_dict())


class Tagged(torch.Tensor):
    pass


def test_a_tensor_whose_gradient_cannot_return_is_detached_or_made_plain():
    def check():
        x = torch.tensor(3.0, requires_grad=True)
        with dist_autograd.context() as context:
            tagged = x.as_subclass(Tagged)
            with refused("Send a dense or sparse COO torch.Tensor, or detach it"):
                rpc.rpc_sync(1, torch.square, (tagged,))
            assert rpc.rpc_sync(1, torch.square, (tagged.detach(),)).item() == 9
            square = rpc.rpc_sync(1, torch.square, (tagged.as_subclass(torch.Tensor),))
            with pytest.raises(RuntimeError, match="Use dist_autograd's backward, or detach"):
                square.backward(retain_graph=True)
            dist_autograd.backward(context, [square], retain_graph=True)
            assert dist_autograd.get_gradients(context)[x] == 6
        (x * square.detach()).backward()
        assert x.grad == 9

        with (
            dist_autograd.context() as context,
            refused("Detach a tensor that outlives its context"),
        ):
            dist_autograd.backward(context, [x * square])
        with dist_autograd.context() as context:
            dist_autograd.backward(context, [x * square.detach()])
            assert dist_autograd.get_gradients(context)[x] == 9

    run_caller(2, check)


def test_a_message_over_the_limit_is_sent_in_parts():
    def check():
        part = bytes(2**29 + 1)
        with refused("Send it in parts"):
            rpc.rpc_sync(1, len, (2 * part,))
        assert sum(rpc.rpc_sync(1, len, (part,)) for _ in range(2)) == 2**30 + 2

    run_caller(2, check)


def test_verify_passes_a_sync_batch_norm_that_the_factory_has_converted():
    def factory():
        torch.manual_seed(0)
        module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))
        return isograd.SyncBatchNorm.convert_sync_batchnorm(module)

    def loss(model, replica):
        return model(batch(replica)).sin().mean()

    def run(rank):
        with refused("do not call train in the step"):
            isograd.verify(factory, loss, step=lambda model: loss(model.train(), rank).backward())
        assert isograd.verify(factory, loss)

    run_ranks(2, run)
