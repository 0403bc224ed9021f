"""The checks of `./dev lint`."""

import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import internals, layers, tidy
from tools.build import Build
from tools.environments import tool_folder
from tools.host import CACHE, ROOT, Command, DevError, say
from tools.includes import CPP_SUFFIXES

_TOOLS = ("clang-format==23.1.5", "clang-tidy==23.1.7", "mypy==2.5.0", "ruff==0.17.8")
_FOLDERS = ("bench", "examples", "include", "python", "src", "tests", "tools")
_ENTRY = ROOT / "dev"


def source_files(paths: Sequence[str]) -> list[Path]:
    """The checkout's C++ and Python files under `paths`, or all of them if there is no path."""
    found = (file for folder in _FOLDERS for file in (ROOT / folder).rglob("*"))
    files = [_ENTRY, *(file for file in found if file.suffix in (*CPP_SUFFIXES, ".py", ".pyi"))]
    chosen: set[Path] = set()
    for path in paths or [str(ROOT)]:
        under = [file for file in files if file.is_relative_to(Path(path).resolve())]
        if not under:
            raise DevError(f"{path} holds none of this checkout's C++ or Python files.")
        chosen.update(under)
    return sorted(chosen)


def reformat(files: Sequence[Path]) -> None:
    tools = tool_folder("lint", _TOOLS)
    cpp, python = _by_language(files)
    _conclude(
        {
            "clang-format": _passes([tools / "clang-format", "-i"], cpp),
            "ruff check": _passes([tools / "ruff", "check", "-q", "--fix-only"], python),
            "ruff format": _passes([tools / "ruff", "format", "-q"], python),
        }
    )


def check(files: Sequence[Path], build: Build) -> None:
    """Runs every check, the quick ones first, and raises if any of them failed."""
    tools = tool_folder("lint", _TOOLS)
    cpp, python = _by_language(files)
    typed = [file for file in python if "tests" not in file.relative_to(ROOT).parts]
    mypy = [
        str(tools / "mypy"),
        "--strict",
        "--no-error-summary",
        f"--cache-dir={CACHE / 'mypy'}",
        f"--python-executable={build.torch.venv / 'bin/python'}",
    ]
    results = {
        "layers": _layers_hold(cpp),
        "clang-format": _passes([tools / "clang-format", "--dry-run", "--Werror"], cpp),
        "ruff check": _passes([tools / "ruff", "check", "-q"], python),
        "ruff format": _passes([tools / "ruff", "format", "-q", "--diff"], python),
    }
    # mypy uses a single core, so clang-tidy does not wait for it.
    with ThreadPoolExecutor(1) as pool:
        types_hold = pool.submit(_passes, mypy, typed)
        results["clang-tidy"] = tidy.check(cpp, tools / "clang-tidy", build)
        results["mypy"] = types_hold.result()
    _conclude(results)
    say(f"lint passed on {len(files)} files")


def _by_language(files: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    cpp = [file for file in files if file.suffix in CPP_SUFFIXES]
    return cpp, [file for file in files if file not in cpp]


def _layers_hold(files: Sequence[Path]) -> bool:
    problems = [problem for file in files for problem in layers.violations(file, ROOT)]
    problems += [problem for file in files for problem in internals.violations(file, ROOT)]
    for problem in problems:
        print(problem, flush=True)
    return not problems


def _passes(command: Command, files: Sequence[Path]) -> bool:
    names = [file.relative_to(ROOT) for file in files]
    return not names or subprocess.call([*command, *names], cwd=ROOT) == 0


def _conclude(results: dict[str, bool]) -> None:
    if failed := [name for name, passed in results.items() if not passed]:
        raise DevError(f"these checks failed: {', '.join(failed)}.")
