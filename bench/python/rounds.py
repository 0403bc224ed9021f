"""Times contenders as bench/rounds.cpp does, and prints the same lines of JSON."""

import json
import random
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

import isograd

# Long enough for the last contender's threads to stop spinning and go to sleep.
_PAUSE_SECONDS = 0.002
# The first calls pay for lazy allocation and for building buckets.
_FIRST_CALLS = 3


@dataclass(frozen=True)
class Plan:
    rounds: int
    turn_seconds: float
    cases: Sequence[str]


class Contender:
    """One way to do the job. Of those that share a name, the report keeps the fastest."""

    def __init__(self, name: str, settings: str, call: Callable[[], object]) -> None:
        """Collective. Warms `call` up."""
        self.name = name
        self.settings = settings
        self.call = call
        self._calls_per_turn: dict[float, int] = {}
        self._repeat(_FIRST_CALLS)

    def take_turn(self, seconds: float) -> float:
        """Collective. Runs for about `seconds`, and returns the slowest rank's time per call."""
        if seconds not in self._calls_per_turn:
            self._calls_per_turn[seconds] = self._calibrate(seconds)
        calls = self._calls_per_turn[seconds]
        time.sleep(_PAUSE_SECONDS)
        self._repeat(calls // 4)  # Wins the caches back from the last contender.
        return self._time(calls) / calls

    def _calibrate(self, seconds: float) -> int:
        calls = 1
        while (elapsed := self._time(calls)) < seconds / 2:
            calls *= 2
        return max(1, round(seconds / elapsed * calls))

    def _time(self, calls: int) -> float:
        _wait_for_gpu()
        dist.all_reduce(torch.zeros(1))  # A barrier that stays on the CPU.
        start = time.perf_counter()
        self._repeat(calls)
        _wait_for_gpu()
        elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        return elapsed.item()

    def _repeat(self, calls: int) -> None:
        call = self.call
        for _ in range(calls):
            call()


def start(join: Callable[[], object] = isograd.init) -> Plan:
    """Joins the job, prints the set-up, and reads the plan from the command line."""
    if len(sys.argv) < 4:
        sys.exit("Expected ROUNDS TURN_MILLISECONDS CASE..., as run.py passes.")
    join()
    record_setup({"torch": torch.__version__, "Python": sys.version.split()[0]})
    return Plan(int(sys.argv[1]), int(sys.argv[2]) / 1000, sys.argv[3:])


def record_setup(facts: Mapping[str, str]) -> None:
    _print({"setup": facts})


def race(contenders: Sequence[Contender], rounds: int, turn_seconds: float) -> list[list[float]]:
    """Collective. Each contender's seconds per call in each round, the same on all ranks."""
    seconds: list[list[float]] = [[] for _ in contenders]
    order = list(range(len(contenders)))
    same_on_all_ranks = random.Random(0)
    for _ in range(rounds):
        # In a fixed order, each contender would always inherit the same one's caches and heap.
        same_on_all_ranks.shuffle(order)
        for index in order:
            seconds[index].append(contenders[index].take_turn(turn_seconds))
    return seconds


def compete(case: str, contenders: Sequence[Contender], plan: Plan) -> None:
    """Collective. Races the contenders, and prints a line for each."""
    times = race(contenders, plan.rounds, plan.turn_seconds)
    for each, seconds in zip(contenders, times, strict=True):
        record_times(case, each.name, each.settings, seconds)


def record_times(case: str, name: str, settings: str, seconds: Sequence[float]) -> None:
    _print({"case": case, "contender": name, "settings": settings, "seconds": seconds})


def _wait_for_gpu() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def _print(record: object) -> None:
    if dist.get_rank() == 0:
        print(json.dumps(record), flush=True)
