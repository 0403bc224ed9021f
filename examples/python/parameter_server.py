"""Trains a sparse embedding table on a parameter server, with data-parallel dense layers.

Rank 0 is the server. Each trainer checks the result against one process:

    isograd run -n 3 python parameter_server.py
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

import isograd
from isograd import dist_autograd, rpc

STEPS, WORDS, RATE = 20, 1000, 0.2


def make_table() -> nn.Embedding:
    torch.manual_seed(0)
    return nn.Embedding(WORDS, 16, sparse=True)


def make_dense() -> nn.Module:
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))


# The server's. Its first call may come as soon as init_rpc has returned on any worker.
_table: list[nn.Embedding] = []


def look_up(words: torch.Tensor) -> torch.Tensor:
    return _table[0].forward(words)


def table_weight() -> rpc.RRef[torch.Tensor]:
    return rpc.RRef(_table[0].weight)


def batch_of(step: int, trainer: int) -> torch.Tensor:
    return (torch.arange(32) * (step + 3) + 17 * trainer) % WORDS


def loss_of(guesses: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(guesses.squeeze(1), (words % 2).float())


def train(trainers: dist.ProcessGroup) -> list[torch.Tensor]:
    dense = isograd.DistributedDataParallel(make_dense(), process_group=trainers)
    table = rpc.rpc_sync("server", table_weight)
    optimizers = [
        isograd.DistributedOptimizer(torch.optim.SGD, map(rpc.RRef, dense.parameters()), lr=RATE),
        # Each trainer applies its own gradient to the table, so each takes its share of the rate.
        isograd.DistributedOptimizer(torch.optim.SGD, [table], lr=RATE / trainers.size()),
    ]
    for step in range(STEPS):
        words = batch_of(step, trainers.rank())
        with dist_autograd.context() as context_id:
            embeddings = rpc.rpc_sync("server", look_up, args=(words,))
            dist_autograd.backward(context_id, [loss_of(dense(embeddings), words)])
            for optimizer in optimizers:
                optimizer.step(context_id)
        # Nobody may look rows up before all have updated them.
        dist.barrier(trainers)
    return [*dense.parameters(), table.to_here()]


def train_alone(trainers: int) -> list[torch.Tensor]:
    table, dense = make_table(), make_dense()
    parameters: list[torch.Tensor] = [*dense.parameters(), table.weight]
    optimizer = torch.optim.SGD(parameters, lr=RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        words = torch.cat([batch_of(step, trainer) for trainer in range(trainers)])
        torch.autograd.backward(loss_of(dense(table(words)), words))
        optimizer.step()
    return parameters


def main() -> None:
    world = isograd.init()
    if world.size() < 2:
        sys.exit("A server needs trainers. Run: isograd run -n 3 python parameter_server.py")
    trainers = dist.new_group(list(range(1, world.size())))
    if world.rank() == 0:
        _table.append(make_table())
        rpc.init_rpc("server")
    else:
        assert isinstance(trainers, dist.ProcessGroup)
        rpc.init_rpc(f"trainer{trainers.rank()}")
        trained = parameters_to_vector(train(trainers))
        difference = (trained - parameters_to_vector(train_alone(trainers.size()))).abs().max()
        print(f"largest difference from one process: {difference.item():.3g}")
    # The server serves in here until the trainers have come too.
    rpc.shutdown()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
