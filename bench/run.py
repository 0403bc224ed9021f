"""Measures isograd against its peers and prints the results as Markdown."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from measurements import Measurements, parse
from report import report
from suites import GPU_SUITE, SUITES, WORKLOADS

_RANKS = 2
_ROUNDS = 15
_QUICK_ROUNDS = 3
_MPIRUN = ["mpirun", "--allow-run-as-root", "-n", str(_RANKS), "--bind-to", "core"]
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # Open MPI's shared-memory path, with the all-reduce algorithm left to the program.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    # Otherwise malloc returns large blocks to the kernel, and whoever allocates in each call (Open
    # MPI, Gloo, a plain backward) also pays for faulting them in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


def measure(
    launcher: Sequence[str], program: str, built: Path, arguments: Sequence[str]
) -> Measurements:
    """Runs a script, or a program in the folder `built`, on all ranks, and exits if it fails."""
    if program.endswith(".py"):
        command = [sys.executable, str(Path(__file__).parent / "python" / program)]
    elif (built / program).is_file():
        command = [str(built.resolve() / program)]
    else:
        sys.exit(f"{built / program} does not exist. Build with -DISOGRAD_BUILD_BENCHMARKS=ON.")
    if shutil.which(launcher[0]) is None:
        sys.exit(f"{launcher[0]} was not found. The CPU suites need Open MPI.")
    job = subprocess.run(
        [*launcher, *command, *arguments],
        env=_ENVIRONMENT | dict(os.environ),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if job.returncode != 0:
        sys.exit(f"{program} failed with status {job.returncode}.")
    # `isograd run` labels each line with its rank.
    return parse(line.removeprefix("[0] ") for line in job.stdout.splitlines())


def _cpu_model() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of the built programs")
    parser.add_argument(
        "--suite", nargs="+", action="extend", choices=list(SUITES), help="run only these suites"
    )
    parser.add_argument(
        "--workload", nargs="+", action="extend", choices=WORKLOADS, help="run only these workloads"
    )
    parser.add_argument(
        "--quick", action="store_true", help=f"run {_QUICK_ROUNDS} rounds instead of {_ROUNDS}"
    )
    parser.add_argument(
        "--gpu-ranks", metavar="N", type=int, help="time the step on GPUs instead, with N ranks"
    )
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    rounds = _QUICK_ROUNDS if options.quick else _ROUNDS
    if options.gpu_ranks:
        launcher = [str(options.bin.resolve() / "isograd"), "run", "-n", str(options.gpu_ranks)]
        suites = {"gpu-step": GPU_SUITE}
        print(f"# Benchmarks\n\nRanks: {options.gpu_ranks}, on a host with {_cpu_model()}.")
    else:
        launcher = _MPIRUN
        suites = {name: SUITES[name] for name in options.suite or SUITES}
        print(f"# Benchmarks\n\n{_RANKS} ranks, each with one thread and core of {_cpu_model()}.")
    for name, suite in suites.items():
        chosen = [case for case in suite.cases if case in (options.workload or ())]
        if options.workload and not chosen and not options.suite:
            continue
        print(f"Measuring {name}...", file=sys.stderr)
        arguments = [str(rounds), str(suite.turn_milliseconds), *(chosen or suite.cases)]
        results = measure(launcher, suite.program, options.bin, arguments)
        print(f"\n{report(suite, results)}", flush=True)


if __name__ == "__main__":
    main()
