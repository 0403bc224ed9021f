"""Measures isograd against its peers at 2 ranks, and prints the results as Markdown."""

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
from suites import SUITES, WORKLOADS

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


def measure(program: str, built: Path, arguments: Sequence[str]) -> Measurements:
    """Runs a script, or a program in the folder `built`, on all ranks, and exits if it fails."""
    if program.endswith(".py"):
        command = [sys.executable, str(Path(__file__).parent / "python" / program)]
    elif (built / program).is_file():
        command = [str(built.resolve() / program)]
    else:
        sys.exit(f"{built / program} does not exist. Build with -DISOGRAD_BUILD_BENCHMARKS=ON.")
    if shutil.which("mpirun") is None:
        sys.exit("mpirun is not on PATH. Install Open MPI.")
    job = subprocess.run(
        [*_MPIRUN, *command, *arguments],
        env=_ENVIRONMENT | dict(os.environ),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if job.returncode != 0:
        sys.exit(f"{program} failed with status {job.returncode}.")
    return parse(job.stdout.splitlines())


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
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    rounds = _QUICK_ROUNDS if options.quick else _ROUNDS
    print(f"# Benchmarks\n\n{_RANKS} ranks, each with one thread and one core of {_cpu_model()}.")
    for name in options.suite or SUITES:
        suite = SUITES[name]
        chosen = [case for case in suite.cases if case in (options.workload or ())]
        if options.workload and not chosen and not options.suite:
            continue
        print(f"Measuring {name}...", file=sys.stderr)
        arguments = [str(rounds), str(suite.turn_milliseconds), *(chosen or suite.cases)]
        print(f"\n{report(suite, measure(suite.program, options.bin, arguments))}", flush=True)


if __name__ == "__main__":
    main()
