"""Measures isograd against its peers and prints the results as Markdown."""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from chart import chart
from measurements import parse
from report import (
    gpu_memory_report,
    memory_layouts_report,
    memory_report,
    memory_scale_report,
    pretrained_memory_report,
    report,
    save_memory_report,
)
from suites import GPU_SUITES, MEMORY_RANKS, PRETRAINED, SUITES, WORKLOADS

_MEMORY_SUITES = ("memory", "memory-layouts", "memory-scale", "pretrained-memory", "save-memory")
_GPU_MEMORY = "gpu-memory"
_RANKS = 2
_ROUNDS = 15
_QUICK_ROUNDS = 3
_MPIRUN = ["mpirun", "--allow-run-as-root", "-n", str(_RANKS), "--bind-to", "core"]
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_ENVIRONMENT = {
    **dict.fromkeys(_THREAD_SETTINGS, "1"),
    # Open MPI's shared-memory path, with the all-reduce algorithm left to the program.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}
_FOR_TIMING = {
    # Otherwise malloc returns large blocks to the kernel, and whoever allocates in each call (Open
    # MPI, Gloo, a plain backward) also pays for faulting them in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}


def lines_of(
    launcher: Sequence[str],
    program: str,
    built: Path,
    arguments: Sequence[str],
    environment: Mapping[str, str],
) -> list[str]:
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
        env={**_ENVIRONMENT, **environment, **os.environ},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if job.returncode != 0:
        sys.exit(f"{program} failed with status {job.returncode}.")
    # `isograd run` labels each line with its rank.
    return [line.removeprefix("[0] ") for line in job.stdout.splitlines()]


def _with_path(folder: Path) -> str:
    return f"PYTHONPATH={folder}{os.pathsep}{os.environ.get('PYTHONPATH', '.')}"


def _cpu_model() -> str:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="the folder of the built programs")
    parser.add_argument(
        "--suite",
        nargs="+",
        action="extend",
        choices=[*SUITES, *_MEMORY_SUITES, *GPU_SUITES, _GPU_MEMORY],
        help="run only these",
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
    parser.add_argument(
        "--default-malloc", action="store_true", help="let malloc give freed memory back, as usual"
    )
    parser.add_argument("--chart", metavar="FILE", type=Path, help="draw the steps' costs, as SVG")
    parser.add_argument("--deepspeed", type=Path, help="a folder that has DeepSpeed's package")
    parser.add_argument("--torchft", type=Path, help="a folder that has torchft's package")
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    rounds = _QUICK_ROUNDS if options.quick else _ROUNDS
    own_launcher = [str(options.bin.resolve() / "isograd"), "run", "-n"]
    if options.gpu_ranks:
        launcher = [*own_launcher, str(options.gpu_ranks)]
        suites = {
            name: GPU_SUITES[name] for name in options.suite or GPU_SUITES if name in GPU_SUITES
        }
        print(f"# Benchmarks\n\nRanks: {options.gpu_ranks}, on a host with {_cpu_model()}.")
    else:
        launcher = _MPIRUN
        suites = {name: SUITES[name] for name in options.suite or SUITES if name in SUITES}
        print(f"# Benchmarks\n\n{_RANKS} ranks, each with one thread and core of {_cpu_model()}.")
    measured = {}
    for name, suite in suites.items():
        chosen = [case for case in suite.cases if case in (options.workload or ())]
        if options.workload and not chosen and not options.suite:
            continue
        print(f"Measuring {name}...", file=sys.stderr)
        arguments = [str(rounds), str(suite.turn_milliseconds), *(chosen or suite.cases)]
        hosts = [sys.executable, str(Path(__file__).parent / "two_hosts.py")]
        if suite.on_two_hosts and subprocess.run([*hosts, "true"], check=False).returncode != 0:
            print(f"\n## {suite.title}\n\nNot run: it needs network namespaces.", flush=True)
            continue
        if suite.threads_per_rank > 1 and _RANKS * suite.threads_per_rank > len(
            os.sched_getaffinity(0)
        ):
            print(f"\n## {suite.title}\n\nNot run: it needs a core for each thread.", flush=True)
            continue
        start = launcher if suite.binds_ranks else [*own_launcher, str(_RANKS)]
        start = hosts if suite.on_two_hosts else start
        if suite.needs_deepspeed and not options.deepspeed:
            print(f"\n## {suite.title}\n\nNot run: it needs DeepSpeed.", flush=True)
            continue
        if suite.needs_deepspeed:
            kernels = f"TORCH_EXTENSIONS_DIR={options.deepspeed / 'kernels'}"
            start = ["env", _with_path(options.deepspeed), kernels, *own_launcher, str(_RANKS)]
        if suite.starts_its_jobs:
            start = ["unshare", "--map-root-user", "--net", "env", _with_path(options.torchft)]
            if not options.torchft or subprocess.run([*start, "true"], check=False).returncode != 0:
                print(f"\n## {suite.title}\n\nNot run: it needs torchft and a network namespace.")
                continue
        settings = dict.fromkeys(_THREAD_SETTINGS, str(suite.threads_per_rank))
        settings |= {} if options.default_malloc or suite.default_malloc else _FOR_TIMING
        results = parse(lines_of(start, suite.program, options.bin, arguments, settings))
        print(f"\n{report(suite, results)}", flush=True)
        measured[name] = results
    if options.chart:
        options.chart.write_text(chart(measured), encoding="utf-8")
    for name in _MEMORY_SUITES:
        if name in options.suite if options.suite else not (options.workload or options.gpu_ranks):
            print(f"\n{_memory_section(name, own_launcher, options.bin)}", flush=True)
    if options.gpu_ranks and _GPU_MEMORY in (options.suite or [_GPU_MEMORY]):
        section = gpu_memory_report(
            lambda *words: float(lines_of(launcher, "gpu_memory.py", options.bin, words, {})[-1])
        )
        print(f"\n{section}", flush=True)


def _memory_section(name: str, own_launcher: Sequence[str], built: Path) -> str:
    def figures(program: str, arguments: list[str], malloc: Mapping[str, str]) -> list[float]:
        print(f"Measuring memory with {arguments[0]}...", file=sys.stderr)
        lines = lines_of([*own_launcher, str(MEMORY_RANKS)], program, built, arguments, malloc)
        return [float(word) for word in lines[-1].split()]

    if name == "pretrained-memory":
        return pretrained_memory_report(
            lambda loader, malloc: figures("pretrained_memory.py", [loader, PRETRAINED], malloc)
        )
    if name == "save-memory":
        return save_memory_report(lambda case: figures("save_memory.py", case, {}))
    sections: Mapping[str, Callable[..., str]] = {
        "memory": memory_report,
        "memory-layouts": memory_layouts_report,
        "memory-scale": memory_scale_report,
    }
    return sections[name](lambda *words: figures("memory.py", [*map(str, words)], {})[0])


if __name__ == "__main__":
    main()
