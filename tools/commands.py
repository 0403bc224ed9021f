"""The command line of `./dev`."""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from tools import lint, packages
from tools.build import BENCHMARKS, PYTHON, TESTS, WARNINGS_AS_ERRORS, Build
from tools.environments import (
    DEFAULT_TORCH,
    SUPPORTED_TORCH,
    add_packages,
    find_torch,
    is_supported,
    side_package,
)
from tools.host import ROOT, Command, DevError, parallel_jobs, phase, run, say

_ALL_PACKAGES = (*packages.BUILD, *packages.GTEST, *packages.MPI, packages.PYTHON_HEADERS)
# What the optional modules and examples/python import. The tests, mypy and benchmarks need these.
_EXAMPLE_REQUIREMENTS = (
    "accelerate==1.16.0",
    "lightning==2.6.6",
    "peft==0.22.0",
    "transformers==5.27.1",
)
# Accelerate and transformers would import it if they found it.
_DEEPSPEED = "deepspeed==0.20.3"
_FOR_DEEPSPEED = "einops hjson msgpack packaging psutil py-cpuinfo pydantic setuptools tqdm"
_TORCHFT = "torchft==0.2.0"
_FOR_TORCHFT = ("opentelemetry-exporter-otlp-proto-http==1.39.0", "opentelemetry-sdk==1.39.0")
_PEER_REQUIREMENTS = ("fairscale==0.4.13", *_FOR_DEEPSPEED.split(), *_FOR_TORCHFT)
# torch's catalogues of sample modules and optimizers import expecttest.
_TEST_REQUIREMENTS = ("pytest>=8", "expecttest==0.3.0", *_EXAMPLE_REQUIREMENTS)


def main(arguments: list[str]) -> int:
    parser = _parser()
    options, passed_on = parser.parse_known_args(arguments)
    if passed_on and options.action in (_lint, _run):
        parser.error(f"unrecognized arguments: {' '.join(passed_on)}")
    options.passed_on = _without_separator(passed_on)
    try:
        options.action(options)
    except (DevError, OSError) as error:
        say(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _demo(options: argparse.Namespace) -> None:
    build = _set_up(options, packages.BUILD)
    build.make(["isograd_cli", "gpt"])
    gpt = build.folder / "bin/gpt"
    job: Command = ["--max-restarts", "1", gpt, "--elastic"] if options.elastic else [gpt]
    _become(["isograd", "run", "-n", str(options.ranks), *job, *options.passed_on], build)


def _test(options: argparse.Namespace) -> None:
    parts = [TESTS, WARNINGS_AS_ERRORS]
    with phase("set-up for the tests"):
        for_hosts = packages.HOSTS if os.environ.get("ISOGRAD_REQUIRE_HOSTS") == "1" else ()
        build = _set_up(options, (*_ALL_PACKAGES, *for_hosts))
        # An interpreter that was built without the sanitizers cannot load an extension with them.
        if not options.sanitize:
            add_packages(build.torch, _TEST_REQUIREMENTS)
            # The benchmarks are built so that they cannot rot. No test runs them.
            parts += [PYTHON, BENCHMARKS]
    with phase("the build"):
        build.make(["all"], parts)
    # One more than the cores, because many tests wait for a time-out.
    environment = {"CTEST_PARALLEL_LEVEL": str(parallel_jobs() + 1), **build.environment()}
    ctest = ["ctest", "--test-dir", str(build.folder), "--output-on-failure", "--no-tests=error"]
    with phase("the tests"):
        if not options.passed_on:
            run([sys.executable, "-m", "unittest", "discover", ROOT / "tools/tests", "-t", ROOT])
        if subprocess.call([*ctest, *options.passed_on], env=environment) != 0:
            raise DevError("the tests failed.")


def _lint(options: argparse.Namespace) -> None:
    files = lint.source_files(options.paths)
    if options.fix:
        lint.reformat(files)
        return
    with phase("set-up for lint"):
        build = _set_up(options, _ALL_PACKAGES)
        add_packages(build.torch, _EXAMPLE_REQUIREMENTS)
        # clang-tidy needs current compile commands, but nothing compiled.
        build.make(["build.ninja"], [TESTS, PYTHON, BENCHMARKS])
    with phase("lint"):
        lint.check(files, build)


def _bench(options: argparse.Namespace) -> None:
    build = _set_up(options, (*packages.BUILD, *packages.MPI, packages.PYTHON_HEADERS))
    add_packages(build.torch, (*_PEER_REQUIREMENTS, *_EXAMPLE_REQUIREMENTS))
    build.make(["isograd_cli", "bench/all", "python/all"], [BENCHMARKS, PYTHON])
    command: list[str | Path] = ["python", ROOT / "bench/run.py", "--bin", build.folder / "bin"]
    for flag, requirement in (("--deepspeed", _DEEPSPEED), ("--torchft", _TORCHFT)):
        try:
            command += [flag, side_package(build.torch, requirement)]
        except DevError as error:
            say(f"going on without {requirement}: {error}")
    _become([*command, *options.passed_on], build)


def _run(options: argparse.Namespace) -> None:
    command = _without_separator(options.command)
    if not command:
        raise DevError("run needs a command, as in `./dev run isograd --help`.")
    build = _set_up(options, (*packages.BUILD, packages.PYTHON_HEADERS))
    build.make(["src/all", "examples/all", "python/all"], [PYTHON])
    _become(command, build)


def _set_up(options: argparse.Namespace, system_packages: tuple[str, ...]) -> Build:
    if options.torch or not importlib.util.find_spec("torch"):
        # Asking for this now saves a user without the rights a second round.
        system_packages += (packages.VENV,)
    packages.require(system_packages)
    name = "sanitize" if options.sanitize else "release"
    if options.torch:
        name += f"-torch-{options.torch}"
    return Build(ROOT / "build" / name, find_torch(options.torch), options.sanitize)


def _become(command: Command, build: Build) -> NoReturn:
    """Replaces this process, so that signals and the exit status are those of `command`."""
    # Python ignores these, and the new program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvpe(command[0], tuple(command), build.environment())
    except OSError as error:
        raise DevError(f"could not run {command[0]}: {error.strerror}.") from error


def _without_separator(arguments: list[str]) -> list[str]:
    return arguments[1:] if arguments[:1] == ["--"] else arguments


def _torch_version(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+", text) or not is_supported(text):
        raise argparse.ArgumentTypeError(
            f"'{text}' is not a full version from {SUPPORTED_TORCH}, such as {DEFAULT_TORCH}"
        )
    return text


def _rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number of 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    # --torch may stand before or after the command. A default would let one overwrite the other.
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "--torch",
        metavar="VERSION",
        type=_torch_version,
        default=argparse.SUPPRESS,
        help="use this torch, with an environment and a build folder of its own",
    )
    parser = argparse.ArgumentParser(
        prog="./dev", description="Sets up what is missing, builds, and runs.", allow_abbrev=False
    )
    parser.add_argument("--torch", metavar="VERSION", type=_torch_version, help="use this torch")
    parser.set_defaults(sanitize=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name, parents=[shared], help=summary, epilog=epilog, allow_abbrev=False
        )

    command = add(
        "demo",
        "train the example GPT on several ranks",
        "Other arguments, such as --text FILE and --steps K, go to the example.",
    )
    command.add_argument("--ranks", metavar="N", type=_rank_count, default=2, help="default: 2")
    command.add_argument(
        "--elastic", action="store_true", help="kill a rank, and take in a new one"
    )
    command.set_defaults(action=_demo)

    command = add("test", "run the tests", "Other arguments, such as -R REGEX, go to ctest.")
    command.add_argument("--sanitize", action="store_true", help="use AddressSanitizer and UBSan")
    command.set_defaults(action=_test)

    command = add("lint", "check formatting, static analysis, types and layers")
    command.add_argument("--fix", action="store_true", help="format in place instead of checking")
    command.add_argument("paths", metavar="PATH", nargs="*", help="default: the whole checkout")
    command.set_defaults(action=_lint)

    command = add("bench", "run the benchmarks", "Other arguments go to bench/run.py.")
    command.set_defaults(action=_bench)

    command = add("run", "run a command with this tree's python and isograd first on PATH")
    command.add_argument("command", metavar="CMD", nargs=argparse.REMAINDER)
    command.set_defaults(action=_run)
    return parser
