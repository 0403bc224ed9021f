"""The backend's collectives, against stock Gloo and against exact values."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

import isograd
from ranks import run_ranks

SIZE = 3
TRANSPORTS = {
    "shm": {},
    "small chunks": {"ISOGRAD_CHUNK_BYTES": "64"},
    "gloo": {"ISOGRAD_TRANSPORT": "gloo"},
}
on_each_transport = pytest.mark.parametrize("environment", TRANSPORTS.values(), ids=TRANSPORTS)
# Later releases of torch have new names for the single-tensor forms, and keep the old ones.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def values(rank, *shape, dtype=torch.float32):
    """Small whole numbers, so that any order of summation is exact."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 30, shape, generator=generator).to(dtype)


def blanks(*shape):
    return [torch.zeros(shape) for _ in range(SIZE)]


def calls_that_gloo_serves(rank, async_op):
    results = {}

    def call(name, function, output, *arguments, **options):
        work = function(output, *arguments, async_op=async_op, **options)
        if async_op:
            work.wait()
        results[name] = output

    for op in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        for dtype in (torch.int32, torch.int64) if op[0] == "B" else (torch.int64, torch.float64):
            own = values(rank, 5, 7, dtype=dtype)
            call(f"all_reduce {op} {dtype}", dist.all_reduce, own, getattr(ReduceOp, op))
    call("complex", dist.all_reduce, torch.complex(values(rank, 4), values(rank + 9, 4)))
    call("scalar", dist.all_reduce, values(rank))
    call("empty", dist.all_reduce, values(rank, 0, 3))
    call("bool", dist.all_reduce, values(rank, 20) > 20, ReduceOp.MAX)
    call("broadcast", dist.broadcast, values(rank, 40), 1)
    call("reduce", dist.reduce, values(rank, 40), 2)
    if rank != 2:
        del results["reduce"]  # Gloo leaves partial sums there.

    own = values(rank, 4, 5)
    parts = list(values(rank, SIZE, 4, 5))
    call("all_gather", dist.all_gather, blanks(4, 5), own)
    call("all_gather tensor", dist.all_gather_into_tensor, torch.zeros(12, 5), own)
    call("scatter", dist.scatter, torch.zeros(4, 5), parts if rank == 1 else None, 1)
    results["gather"] = blanks(4, 5) if rank == 1 else None
    call("gather input", dist.gather, own, results["gather"], 1)
    call("reduce_scatter", dist.reduce_scatter, torch.zeros(4, 5), parts)
    call("reduce_scatter tensor", dist.reduce_scatter_tensor, torch.zeros(4, 5), torch.cat(parts))
    call("all_to_all", dist.all_to_all_single, torch.zeros(12, 5), torch.cat(parts))
    received, sent = [rank] * SIZE, [0, 1, 2]
    output = torch.zeros(rank * SIZE, 2)
    call("all_to_all splits", dist.all_to_all_single, output, values(rank, 3, 2), received, sent)

    call("all_reduce list", dist.all_reduce_coalesced, [values(rank, 3), values(rank + 5, 2, 2)])
    outputs = [[torch.zeros(3), torch.zeros(2, 2)] for _ in range(SIZE)]
    inputs = [values(rank, 3), values(rank + 5, 2, 2)]
    call("all_gather lists", dist.all_gather_coalesced, outputs, inputs)

    sparse = torch.sparse_coo_tensor(
        [[rank, 4, rank]], values(rank, 3, 2), (6, 2), check_invariants=True
    )
    call("sparse", dist.all_reduce, sparse)
    results["sparse"] = sparse.to_dense()
    return results


@functools.cache
def results_of_gloo():
    return run_ranks(SIZE, lambda rank: calls_that_gloo_serves(rank, False), backend="gloo")


@on_each_transport
@pytest.mark.parametrize("async_op", [False, True])
def test_results_are_those_of_gloo(environment, async_op):
    results = run_ranks(
        SIZE, lambda rank: calls_that_gloo_serves(rank, async_op), environment=environment
    )
    torch.testing.assert_close(results, results_of_gloo(), rtol=0, atol=0)


def test_asynchronous_calls_work_in_inference_mode():
    results = run_ranks(SIZE, torch.inference_mode()(lambda r: calls_that_gloo_serves(r, True)))
    torch.testing.assert_close(results, results_of_gloo(), rtol=0, atol=0)


@on_each_transport
def test_lists_may_be_uneven(environment):
    def run(rank):
        gathered = [torch.zeros(other, 2) for other in range(SIZE)]
        dist.all_gather(gathered, values(rank, rank, 2))
        assert_equal(gathered, [values(other, other, 2) for other in range(SIZE)])

        output = torch.zeros(rank + 1)
        inputs = [values(rank, other + 1) for other in range(SIZE)]
        dist.reduce_scatter(output, inputs, ReduceOp.AVG)
        assert_equal(output, sum(values(other, rank + 1) for other in range(SIZE)) / SIZE)
        assert_equal(inputs, [values(rank, other + 1) for other in range(SIZE)])

        outputs = [torch.zeros(other, rank + 1) for other in range(SIZE)]
        dist.all_to_all(outputs, [values(rank, rank, other + 1) for other in range(SIZE)])
        assert_equal(outputs, [values(other, other, rank + 1) for other in range(SIZE)])

    run_ranks(SIZE, run, environment=environment)


@on_each_transport
def test_a_column_changes_and_its_neighbours_do_not(environment):
    def matrix(rank, rows=4):
        return torch.arange(rows * 3.0).view(rows, 3) + 100 * rank

    def run(rank):
        first, second = matrix(0)[:, 1], matrix(1)[:, 1]
        own, total = matrix(rank)[:, 1], first + second
        halves = [first.chunk(2)[rank], second.chunk(2)[rank]]
        cases = [
            (dist.all_reduce, total),
            (lambda out: dist.broadcast(out, 1), second),
            (lambda out: dist.reduce(out, 0), second if rank else total),
            (lambda out: dist.all_gather_into_tensor(out, own[:2]), [first[:2], second[:2]]),
            (lambda out: dist.all_gather(list(out.chunk(2)), own[:2]), [first[:2], second[:2]]),
            (
                lambda out: dist.gather(own[:2], None if rank else list(out.chunk(2)), 0),
                second if rank else [first[:2], second[:2]],
            ),
            (
                lambda out: dist.scatter(out, None if rank else [second, first], 0),
                [second, first][rank],
            ),
            (lambda out: dist.reduce_scatter(out, [own, own]), total),
            (
                lambda out: dist.reduce_scatter_tensor(out, matrix(rank, 8)[:, 1]),
                (matrix(0, 8) + matrix(1, 8))[:, 1].chunk(2)[rank],
            ),
            (lambda out: dist.all_to_all_single(out, own), halves),
            (lambda out: dist.recv(out, 0) if rank else dist.send(out, 1), first),
        ]
        for call, column in cases:
            actual, expected = matrix(rank), matrix(rank)
            call(actual[:, 1])
            expected[:, 1] = torch.cat(column) if isinstance(column, list) else column
            assert_equal(actual, expected)

    run_ranks(2, run, environment=environment)


@on_each_transport
def test_half_precision_neither_overflows_nor_underflows(environment):
    def run(_):
        for value in (30000, 6e-8):
            tensor = torch.full((100,), value, dtype=torch.float16)
            expected = tensor.clone()
            dist.all_reduce(tensor, ReduceOp.AVG)
            assert expected.all()
            assert_equal(tensor, expected)

    run_ranks(4, run, environment=environment)


@on_each_transport
def test_an_average_of_integers_rounds_toward_zero(environment):
    def run(rank):
        terms = [[1, -1, 40], [2, -2, 40], [2, -2, 41]][rank]
        means = [1, -1, 40]
        for dtype in torch.int8, torch.int16, torch.int64:
            tensor = torch.tensor(terms, dtype=dtype)
            own = torch.zeros(1, dtype=dtype)
            dist.reduce_scatter(own, list(tensor.split(1)), ReduceOp.AVG)
            assert own.item() == means[rank]
            dist.reduce(tensor, 1, ReduceOp.AVG)
            assert tensor.tolist() == (means if rank == 1 else terms)
            with torch.inference_mode():
                strided = torch.tensor([terms] * 2, dtype=dtype).t()
                dist.all_reduce(strided, ReduceOp.AVG, async_op=True).wait()
            assert strided.t().tolist() == [means] * 2
        # A float64 could not hold it.
        large = torch.tensor(2**60 + rank)
        dist.all_reduce(large, ReduceOp.AVG)
        assert large.item() == 2**60 + 1
        with pytest.raises(isograd.UsageError, match="average of bool"):
            dist.all_reduce(torch.tensor(True), ReduceOp.AVG)

    run_ranks(3, run, environment=environment)


def test_objects():
    def run(rank):
        everyone = [{"rank": "x" * 1000 * other} for other in range(SIZE)]
        gathered = [None] * SIZE
        dist.all_gather_object(gathered, everyone[rank])
        assert gathered == everyone

        gathered = [None] * SIZE if rank == 1 else None
        dist.gather_object(everyone[rank], gathered, 1)
        assert rank != 1 or gathered == everyone

        box = [everyone[rank]]
        dist.broadcast_object_list(box, 2)
        assert box == [everyone[2]]
        dist.scatter_object_list(box, everyone if rank == 0 else None, 0)
        assert box == [everyone[rank]]

        if rank == 1:
            dist.send_object_list(box, 0)
        if rank == 0:
            assert dist.recv_object_list(box, 1) == 1
            assert box == [everyone[1]]

    run_ranks(SIZE, run)


def test_functional_collectives():
    def run(rank):
        world = dist.group.WORLD
        everyone = [values(other, 6, 2) for other in range(SIZE)]
        own, total, whole = everyone[rank], sum(everyone), torch.cat(everyone)
        shard = total.chunk(SIZE)[rank]
        assert_equal(functional.all_reduce(own, "avg", world).wait(), total / SIZE)
        assert_equal(functional.broadcast(own, 1, world).wait(), everyone[1])
        assert_equal(functional.all_gather_tensor(own, 0, world).wait(), whole)
        assert_equal(functional.reduce_scatter_tensor(own, "sum", 0, world).wait(), shard)
        assert_equal(
            functional.all_to_all_single(own, None, None, world).wait(),
            torch.cat([other.chunk(SIZE)[rank] for other in everyone]),
        )
        pair = [own, own.long()]
        for results, expected in [
            (functional.all_reduce_coalesced(pair, "sum", world), total),
            (functional.all_gather_into_tensor_coalesced(pair, world), whole),
            (functional.reduce_scatter_tensor_coalesced(pair, "sum", [0, 0], world), shard),
        ]:
            assert_equal([result.wait() for result in results], [expected, expected.long()])

    run_ranks(SIZE, run)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
def test_gather_into_one_tensor():
    def run(rank):
        output = torch.zeros(SIZE * 4) if rank == 1 else None
        dist.gather_single(values(rank, 4), output, 1)
        return output

    assert_equal(run_ranks(SIZE, run)[1], torch.cat([values(rank, 4) for rank in range(SIZE)]))


def test_bad_arguments_leave_the_group_usable():
    def run(rank):
        own = torch.ones(2)
        group = dist.group.WORLD
        cases = {
            "one tensor for each of 2 ranks": lambda: dist.all_gather([own], own),
            "its list holds 3 float32": lambda: dist.all_gather([torch.ones(3)] * 2, own),
            "list of one dtype": lambda: group.alltoall([own, own.long()], [own, own]),
            "one tensor per process": lambda: group.allreduce([own, own]),
            "of float32 values": lambda: dist.all_reduce(own, ReduceOp.BAND),
            "of sparse": lambda: dist.all_reduce(own.to_sparse(), ReduceOp.MAX),
            "tags run from 0": lambda: dist.send(own, 1 - rank, tag=-1),
            "ranks 0 to 1": lambda: group.recv([own], -1, 0),
        }
        for message, call in cases.items():
            with pytest.raises(isograd.UsageError, match=message):
                call()
        dist.all_reduce(own)
        assert own.tolist() == [2, 2]

    run_ranks(2, run)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
