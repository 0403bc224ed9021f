"""Calls and references, through the interface of torch.distributed.rpc."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.rpc
from torch import nn

import isograd
from isograd import dist_autograd, rpc
from ranks import free_port, run_ranks
from workers import assert_become_empty, run_caller, run_workers


def echo(value):
    return value


def fail(error):
    raise error


class PickyError(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


class Unreadable:
    def __reduce__(self):
        return fail, (OSError("cannot be read"),)


COUNTERS = weakref.WeakSet()


class Counter:
    def __init__(self, start=0):
        self.value = start
        COUNTERS.add(self)

    def add(self, amount, *, times=1):
        self.value += amount * times
        return self.value

    @rpc.functions.async_execution
    def add_from(self, worker, amount):
        return rpc.rpc_async(worker, echo, (amount,)).then(lambda done: self.add(done.wait()))


def count_counters():
    return len(COUNTERS)


def test_calls_take_any_picklable_callable_and_arguments():
    def check(rank):
        other = 1 - rank
        ones = torch.ones(2)
        assert rpc.get_worker_info() == rpc.WorkerInfo(f"w{rank}", rank)
        for to in (other, f"w{other}", rpc.get_worker_info(f"w{other}")):
            assert rpc.rpc_sync(to, rpc.get_worker_info).id == other
        assert rpc.rpc_sync(other, torch.add, (ones, 3), {"alpha": 2}).equal(7 * ones)
        assert rpc.rpc_sync(rank, min, args=(3, 1)) == 1
        futures = [rpc.rpc_async(other, torch.mul, (ones, n)) for n in range(50)]
        assert [result[0] for result in torch.futures.wait_all(futures)] == list(range(50))
        assert futures[3].then(lambda done: done.wait().sum()).wait() == 6

    run_workers(2, check)


def test_tensors_and_modules_arrive_whole():
    def check():
        grid = torch.arange(12.0).view(3, 4)
        tensors = [grid.t(), grid[:, 1], grid.bfloat16(), grid.to_sparse(), torch.randn(2**20 + 1)]
        sent = {"tensors": tensors, "twice": (grid, grid), "meta": torch.empty(2, device="meta")}
        got = rpc.rpc_sync(1, echo, (sent,))
        torch.testing.assert_close(got["tensors"], tensors, rtol=0, atol=0)
        assert got["twice"][0] is got["twice"][1]
        assert got["meta"].is_meta

        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        model[1].bias.requires_grad_(False)
        twin = rpc.rpc_sync(1, echo, (model,))
        assert twin[1].weight is twin[0].weight
        assert [(type(p), p.requires_grad) for p in twin.parameters()] == [
            (nn.Parameter, trained) for trained in (True, True, False)
        ]
        torch.testing.assert_close(twin.state_dict(), model.state_dict())

    run_caller(2, check)


def raise_picky():
    raise PickyError(1, 2)


def test_exceptions_keep_their_type_text_and_worker():
    def check():
        for get in (
            rpc.rpc_sync,
            lambda *call: rpc.rpc_async(*call).wait(),
            lambda *call: torch.futures.wait_all([rpc.rpc_async(*call)]),
            lambda *call: rpc.remote(*call).to_here(),
            lambda *call: rpc.remote(*call).rpc_sync().anything(),
        ):
            with pytest.raises(IndexError, match=r'(?s)On worker "w1".*row 7.*in fail'):
                get(1, fail, (IndexError("row 7"),))
        with pytest.raises(rpc.RemoteError, match=r"PickyError: \(1, 2\)"):
            rpc.rpc_sync(1, raise_picky)
        with pytest.raises(rpc.RemoteError, match="SystemExit"):
            rpc.rpc_sync(1, sys.exit)
        with pytest.raises(OSError, match=r'"w1".*cannot be read'):
            rpc.rpc_sync(1, echo, (Unreadable(),))
        with pytest.raises(OSError, match="cannot be read"):
            rpc.rpc_async(1, Unreadable).wait()
        with pytest.raises(TypeError, match=r'"w1".*cannot pickle'):
            rpc.rpc_sync(1, threading.Lock)
        assert rpc.rpc_sync(1, echo, (5,)) == 5

    run_caller(2, check)


def test_bad_calls_are_refused_before_they_leave():
    def check():
        with pytest.raises(isograd.UsageError, match='no worker named "w7"'):
            rpc.rpc_sync("w7", echo, (1,))
        with pytest.raises(TypeError, match=r"Write args=\(x,\)"):
            rpc.rpc_sync(0, echo, torch.ones(1))
        with pytest.raises(TypeError, match="must be callable"):
            rpc.remote(0, 5)
        with pytest.raises((AttributeError, pickle.PicklingError)):
            rpc.rpc_async(0, lambda: 1)
        for timeout in (-2, float("nan")):
            with pytest.raises(isograd.UsageError, match="timeout"):
                rpc.rpc_sync(0, echo, (1,), timeout=timeout)
        for duplicate in (pickle.dumps, copy.deepcopy):
            with pytest.raises(isograd.UsageError, match="only as a part of a remote call"):
                duplicate(rpc.RRef(1))

    run_caller(1, check)


def run_traced(x):
    return torch.jit.trace(torch.neg, x)(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchs_names_exist_and_wrong_arguments_are_named():
    def refused(name, call, *args, **kwargs):
        with pytest.raises(TypeError, match=f"{name} must be .* but has the type"):
            call(*args, **kwargs)

    def check(_rank):
        refused("name", rpc.init_rpc, 0)
        refused("backend", rpc.init_rpc, "w0", 0, 1)
        for name, value in (("rank", "0"), ("world_size", 1.0), ("rpc_backend_options", {1: 2})):
            refused(name, rpc.init_rpc, "w0", **{name: value})
        for name in ("rpc_timeout", "num_worker_threads", "init_method"):
            options = rpc.TensorPipeRpcBackendOptions(**{name: timedelta(1)})
            refused(name, rpc.init_rpc, "w0", rpc_backend_options=options)
        assert isinstance(options, rpc.RpcBackendOptions)
        for seconds in (0, 0.07):
            rpc.init_rpc("w0", rpc_backend_options=rpc.RpcBackendOptions(seconds))
            assert rpc.get_rpc_timeout() == seconds
            rpc.shutdown()

        rpc.init_rpc("w0", torch.distributed.rpc.BackendType.TENSORPIPE)
        assert rpc.api.get_rpc_timeout() == 60
        assert isinstance(rpc.api.remote(0, int), rpc.PyRRef)
        assert rpc.get_worker_info(0).name == "w0"
        with pytest.raises(isograd.UsageError, match="no worker of rank -1"):
            rpc.get_worker_info(-1)
        refused("worker_name", rpc.get_worker_info, 0.0)
        refused("to", rpc.rpc_sync, None, int)
        refused("kwargs", rpc.rpc_async, 0, int, (), [1])
        refused("timeout", rpc.remote, 0, int, timeout=timedelta(1))
        x = torch.ones((), requires_grad=True)
        with dist_autograd.context() as context:
            refused("roots", dist_autograd.backward, context, x)
            refused("roots", dist_autograd.backward, context, [1.0])
            refused("context_id", dist_autograd.backward, [x], context)
            refused("context_id", dist_autograd.get_gradients, None)

        if hasattr(torch.jit, "trace"):  # torch 2.16 has removed it.
            module = torch.jit.trace(nn.Tanh(), x)
            for script in (torch.jit.trace(torch.neg, x), module, module.forward):
                with pytest.raises(isograd.UsageError, match="cannot carry TorchScript"):
                    rpc.rpc_sync(0, script, (x,))
            assert rpc.rpc_sync(0, run_traced, (x,)) == -1
        rpc.shutdown()

    run_ranks(1, check, backend=None)


@rpc.functions.async_execution
def never():
    return torch.futures.Future()


def test_calls_time_out():
    def check():
        with pytest.raises(isograd.TimeoutError, match=r'never from worker "w1".* 0.2 s'):
            rpc.rpc_sync(1, never)
        with pytest.raises(isograd.TimeoutError, match=r"0\.05 s"):
            rpc.rpc_async(1, never, timeout=0.05).wait()
        with pytest.raises(isograd.TimeoutError):
            rpc.remote(1, never, timeout=0.01).to_here()
        assert rpc.rpc_sync(1, time.sleep, (0.3,), timeout=0) is None

    run_caller(2, check, options={"rpc_timeout": 0.2})


def bounce(left):
    if left == 0:
        return 0
    return 1 + torch.futures.wait_all([rpc.rpc_async(left % 2, bounce, (left - 1,))])[0]


def test_functions_that_wait_do_not_starve_one_thread():
    assert run_caller(2, lambda: bounce(60), options={"num_worker_threads": 1}) == 60


def test_callbacks_that_wait_do_not_starve_each_other():
    def check():
        def pair(n):
            late = rpc.rpc_async(1, time.sleep, (0.3,))
            early = rpc.rpc_async(2, time.sleep, (0.05,))
            return early.then(lambda _: torch.futures.wait_all([late]) and n)

        return torch.futures.wait_all([pair(n) for n in range(40)])

    assert run_caller(3, check, options={"num_worker_threads": 40}) == list(range(40))


def test_a_failed_future_keeps_no_frame_alive():
    def attempt():
        counter = rpc.remote(1, Counter)
        with pytest.raises(AttributeError):
            counter.rpc_async().missing().wait()

    def check():
        attempt()
        gc.collect()
        assert_become_empty(0, 1)

    run_caller(2, check)


def test_a_failure_ends_wait_all_at_once():
    def check():
        pending = rpc.rpc_async(0, never, timeout=0)
        for failed, error in (
            (rpc.rpc_async(0, fail, (KeyError("row 7"),)), KeyError),
            (rpc.rpc_async(0, never, timeout=0.01), isograd.TimeoutError),
            (rpc.rpc_async(0, Unreadable), OSError),
        ):
            with pytest.raises(error):
                torch.futures.wait_all([pending, failed])
            for read in (failed.wait, failed.value):
                with pytest.raises(error):
                    read()
            assert failed.then(lambda done: done.done()).wait()
        assert not pending.done()
        rpc.shutdown(graceful=False)

    run_ranks(1, lambda _: rpc.init_rpc("w0") or check(), backend=None)


def test_the_callee_prints_an_error_that_nobody_reads(capfd):
    def check():
        rpc.rpc_async(1, fail, (KeyError("unread"),))
        rpc.remote(1, fail, (IndexError("unfetched"),))
        rpc.rpc_async(1, "unregistered")

    run_caller(2, check)
    printed = capfd.readouterr().err
    for error in ("KeyError: 'unread'", "IndexError: unfetched", "isograd::UsageError: No func"):
        assert printed.count(f'isograd: On worker "w1", {error}') == 1


class Batch:
    ready = None
    terms = None

    @staticmethod
    @torch.distributed.rpc.functions.async_execution
    def add(term):
        Batch.terms.append(term)
        if len(Batch.terms) == 3:
            Batch.ready.set_result(sum(Batch.terms))
        return Batch.ready


@rpc.functions.async_execution
def not_a_future():
    return 1


@rpc.functions.async_execution
def fail_later():
    return rpc.rpc_async(0, fail, (KeyError("late"),))


def test_async_execution_holds_no_thread(monkeypatch):
    monkeypatch.setattr(Batch, "ready", torch.futures.Future())
    monkeypatch.setattr(Batch, "terms", [])

    def check(rank):
        with pytest.raises(TypeError, match="must return a Future"):
            rpc.rpc_sync(0, not_a_future)
        with pytest.raises(KeyError, match="late"):
            rpc.rpc_sync(1, fail_later)
        return rpc.rpc_sync(0, Batch.add, (10**rank,))

    assert run_workers(3, check, options={"num_worker_threads": 1}) == [111] * 3


def add_through(counter: rpc.RRef[Counter], amount):
    return counter.rpc_sync().add(amount)


def test_references_have_proxies_and_are_freed_with_the_last_holder():
    def check():
        counter = rpc.remote("w1", Counter, kwargs={"start": 1})
        assert counter.rpc_sync().add(1, times=2) == 3
        assert counter.rpc_async().add(1).wait() == 4
        assert counter.remote().add(1).to_here() == 5
        assert counter.rpc_sync().add_from("w2", 2) == 7
        assert counter.remote().add_from("w2", 1).to_here() == 8
        assert rpc.rpc_sync(2, add_through, (counter, 1)) == 9
        assert counter.to_here().value == 9
        assert (counter.owner_name(), counter.is_owner()) == ("w1", False)
        assert counter.confirmed_by_owner()
        with pytest.raises(isograd.UsageError, match="Use to_here"):
            counter.local_value()

        own = rpc.RRef(Counter())
        assert rpc.rpc_sync(2, add_through, (own, 4)) == 4
        assert rpc.rpc_sync(1, echo, (own,)).to_here() is own.local_value()

        holder = rpc.remote(2, echo, ([counter],))
        del counter, own
        gc.collect()
        assert holder.to_here()[0].rpc_sync().add(1) == 10
        del holder
        assert_become_empty(0, 1, 2)
        assert [rpc.rpc_sync(to, count_counters) for to in range(3)] == [0, 0, 0]

    run_caller(3, check)


def is_confirmed(rref):
    return rref.confirmed_by_owner()


def test_a_reference_is_confirmed_once_it_is_received_or_fetched():
    def check():
        for number in range(100):
            made = rpc.remote(1, echo, (number,))
            assert rpc.rpc_sync(2, is_confirmed, (made,))
            fetched = rpc.remote(1, echo, (number,))
            assert fetched.to_here() == number
            assert fetched.confirmed_by_owner()
        del made, fetched
        assert_become_empty(0, 1, 2)
        assert not rpc.remote(1, never, timeout=0.05).confirmed_by_owner()

    run_caller(3, check)


def test_ids_and_flags_in_a_message_are_checked():
    def check():
        for name, more in (("borrow", ()), ("to_here", ()), ("release", (1,))):
            with pytest.raises(rpc.RemoteError, match="names no worker"):
                rpc.rpc_sync(0, f"isograd.{name}", (2**62, *more))
        for indices, is_coalesced in (
            ([[0, 0, 1], [1, 2, 0]], True),
            ([[0, 0, 1], [2, 1, 0]], False),
            ([[0, 1, 1], [1, 2, 2]], False),
        ):
            sent = torch.sparse_coo_tensor(indices, [1.0, 2, 3], check_invariants=True)
            dense = sent.to_dense()
            got = rpc.rpc_sync(0, echo, (sent._coalesced_(True),))
            assert got.is_coalesced() == is_coalesced
            assert got.coalesce().values().tolist() == dense[dense != 0].tolist()
        assert_become_empty(0)

    run_caller(1, check)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_dead_worker_fails_its_calls_by_name_and_the_others_go_on():
    def check():
        pending = rpc.rpc_async("w2", never, timeout=0)
        for call in (lambda: rpc.rpc_sync("w2", die), pending.wait):
            with pytest.raises(isograd.PeerError, match=r'worker "w2" \(rank 2\) has died'):
                call()
        return rpc.rpc_sync("w1", echo, (5,))

    assert run_caller(3, check, may_die=[2]) == 5


@pytest.mark.parametrize("backend", [None, "gloo", "isograd"])
def test_init_refuses_a_duplicate_name_or_a_second_call_and_works_again(backend):
    def check(rank):
        if backend:
            dist.init_process_group(backend)
        with pytest.raises(RuntimeError, match='"same" is not unique: ranks 0 and 2'):
            rpc.init_rpc("other" if rank == 1 else "same", rank=rank, world_size=3)
        for place in ({"rank": rank}, {"backend": rpc.BackendType.TENSORPIPE}):
            rpc.init_rpc(f"w{rank}", **place)
            with pytest.raises(RuntimeError, match="already initialized"):
                rpc.init_rpc("again")
            assert rpc.rpc_sync((rank + 1) % 3, echo, (rank,)) == rank
            rpc.shutdown()
        with pytest.raises(RuntimeError, match="not running"):
            rpc.shutdown()

    run_ranks(3, check, backend=None)


def test_init_takes_an_address_and_torchs_own_options(tmp_path):
    def check(rank):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
            del os.environ[name]
        with pytest.raises(isograd.UsageError, match="needs a world_size"):
            rpc.init_rpc("late", rank=rank)
        options = torch.distributed.rpc.TensorPipeRpcBackendOptions(
            init_method=f"file://{tmp_path}/meeting?rank={rank}&world_size=2"
        )
        rpc.init_rpc(f"w{rank}", rpc_backend_options=options)
        rpc.shutdown()

    run_ranks(2, check, backend=None)
    assert not (tmp_path / "meeting").exists()


def test_init_shares_its_address_with_a_process_group(tmp_path):
    file, tcp = tmp_path / "meeting", f"tcp://127.0.0.1:{free_port()}"

    def check(rank):
        # In the second round, the worker that would remove the file is not in the group.
        for address, first in ((tcp, 0), (f"file://{file}", 1), (f"file://{file}-all", 0)):
            if rank >= first:
                dist.init_process_group("gloo", address, rank=rank - first, world_size=3 - first)
            options = rpc.TensorPipeRpcBackendOptions(init_method=address)
            rpc.init_rpc(f"w{rank}", None, rank, 3, options)
            if rank >= first:
                assert address == tcp or Path(address.removeprefix("file://")).exists()
                dist.barrier(dist.new_group())
            rpc.shutdown()
            if rank >= first:
                dist.destroy_process_group()

    run_ranks(3, check, backend=None)


def test_a_forked_child_cannot_call_and_harms_nobody():
    def check():
        counter = rpc.remote(1, Counter)
        if (child := os.fork()) == 0:
            try:
                with pytest.raises(isograd.UsageError, match="not running"):
                    rpc.rpc_sync(1, echo, (1,))
                del counter
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert counter.rpc_sync().add(1) == 1

    run_caller(2, check)


def test_workers_may_exit_without_shutdown():
    program = Path(__file__).parent / "programs/rpc_exit.py"
    job = subprocess.run(
        ["isograd", "run", "-n", "2", sys.executable, program],
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (job.returncode, job.stderr) == (0, "")


def test_python_calls_a_cpp_worker_and_gradients_cross_both_ways():
    def check(rank):
        if rank == 1:
            return subprocess.run(["rpc_peer"], check=False).returncode
        rpc.init_rpc("python")
        assert rpc.rpc_sync("cpp", "describe", ({"a": [1, 2.5]}, 1)) == ("a", 2.5, False)
        assert rpc.rpc_async("cpp", "describe", ({"b": (4,)}, None)).wait() == ("b", 4, True)
        x = torch.tensor([5.0, 6, 7], requires_grad=True)
        with dist_autograd.context() as context:
            weighed = rpc.remote("cpp", "weigh", (x,))
            dist_autograd.backward(context, [rpc.rpc_sync("cpp", "sum", (weighed,))])
            weight = rpc.rpc_sync("cpp", "weight").to_here()
            assert dist_autograd.get_gradients(context)[x].tolist() == weight.tolist() == [0, 1, 2]
            assert rpc.rpc_sync("cpp", "gradient", (context,)).equal(x)
        with pytest.raises(rpc.RemoteError, match=r'"cpp", std::out_of_range'):
            rpc.rpc_sync("cpp", "describe", ({"a": []}, 3))
        with pytest.raises(rpc.RemoteError, match="needs a tensor, but got a Python object"):
            rpc.rpc_sync("cpp", "sum", (rpc.RRef(Counter()),))
        assert rpc.rpc_sync("cpp", "sum", (rpc.RRef(x.detach()),)) == 18
        with pytest.raises(rpc.RemoteError, match="No function"):
            rpc.rpc_sync("cpp", echo, (1,))
        with pytest.raises(isograd.UsageError, match=r"args\[0\]\[1\] is a set"):
            rpc.rpc_sync("cpp", "weigh", ([1, set()],))
        rpc.shutdown()
        return 0

    assert run_ranks(2, check, backend=None) == [0, 0]
