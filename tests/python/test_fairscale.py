import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import isograd
from isograd.fairscale import OSS, ShardedDataParallel
from ranks import run_ranks
from sharded import Stack, loss_of


def seeded_stack():
    torch.manual_seed(0)
    return Stack()


def test_a_fairscale_program_equals_one_process():
    def run(rank):
        module, reference = seeded_stack(), seeded_stack()
        settings = {"lr": 0.1, "momentum": 0.9}
        optimizers = [
            OSS(params=module["a"].parameters(), optim=optim.SGD, broadcast_fp16=True, **settings),
            OSS([*module["b"].parameters(), *module["c"].parameters()], **settings),
        ]
        model = ShardedDataParallel(module, optimizers, reduce_buffer_size=0, reduce_fp16=True)
        plain = optim.SGD(reference.parameters(), **settings)
        assert model.keys() == module.keys()
        for step in range(4):
            model.zero_grad()
            model.refresh_trainable()
            with model.no_sync():
                loss_of(model, rank, step).backward()
            if step % 2:
                model.reduce()
            else:
                (0 * loss_of(model, rank, step)).backward()
            for optimizer in optimizers:
                optimizer.refresh_trainable()
                optimizer.step()
            plain.zero_grad()
            (sum(loss_of(reference, other, step) for other in range(3)) / 3).backward()
            plain.step()
        torch.testing.assert_close(module.state_dict(), reference.state_dict())

    run_ranks(3, run)


def test_the_consolidated_state_is_that_of_the_plain_optimizer():
    def run(rank):
        module, reference = seeded_stack(), seeded_stack()
        optimizer = OSS(module.parameters(), optim.Adam)
        plain = optim.Adam(reference.parameters())
        for net, each in (ShardedDataParallel(module, optimizer), optimizer), (reference, plain):
            loss_of(net, 0).backward()
            each.step()
        expected = plain.state_dict()["state"]
        optimizer.consolidate_state_dict(recipient_rank=1)
        if rank == 1:
            torch.testing.assert_close(optimizer.state_dict()["state"], expected)
        else:
            with pytest.raises(RuntimeError, match="consolidate_state_dict"):
                optimizer.state_dict()
        torch.testing.assert_close(optimizer.state_dict(all_ranks=True)["state"], expected)

        shares = [groups[0]["params"] for groups in optimizer.partition_parameters()]
        assert set(shares[0]) | set(shares[1]) == set(module.parameters())
        assert set(shares[0]) & set(shares[1]) == {layer.weight for layer in module.values()}

    run_ranks(2, run)


def test_the_clipped_norm_spans_groups_and_follows_the_filter():
    def run(rank):
        group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
        module = nn.Linear(1, 1)
        optimizer = OSS(module.parameters(), group=group, lr=1)
        model = ShardedDataParallel(module, optimizer, process_group=group)
        model(torch.tensor([3.0 if rank < 2 else 4.0])).backward()
        assert optimizer.clip_grad_norm(2.5, filter_params_fn=lambda each: each[:1]) == 5
        before = module.bias.item()
        optimizer.step()
        assert module.bias.item() == pytest.approx(before - 0.5, abs=1e-5)
        with pytest.raises(isograd.UsageError, match="same one"):
            ShardedDataParallel(module, optimizer, process_group=dist.group.WORLD)

    run_ranks(4, run)


def test_buffers_can_be_shared_on_request():
    def run(rank):
        module = nn.BatchNorm1d(2)
        model = ShardedDataParallel(module, OSS(module.parameters()), broadcast_buffers=False)
        module.running_mean += rank + 1
        model.sync_buffers(blocking=True)
        assert module.running_mean.tolist() == [1, 1]

    run_ranks(2, run)
