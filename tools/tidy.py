"""Runs clang-tidy, and remembers by their content the files that passed.

Several checks walk all of LibTorch's declarations, which takes longer than checking a source. So
the sources that the build compiles as one unit are checked as one. Each is then parsed alone,
which shows that it includes what it uses, with the few checks that must see a single file.
"""

import hashlib
import json
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from tools.build import Build
from tools.host import CACHE, ROOT, output_of, parallel_jobs, say
from tools.includes import closure
from tools.torch_module import module_flags

# Flags that are for the build alone, and how many words each takes. The precompiled header is
# among them: only the compiler that wrote it can read it.
_BUILD_ONLY = {"-o": 2, "-c": 2, "-include": 2, "-Winvalid-pch": 1, "-Werror": 1}
# In a unit these would miss a finding, or make one up.
_PER_FILE = ("misc-unused-alias-decls", "misc-unused-using-decls", "readability-duplicate-include")
_ONLY_PER_FILE = ",".join(["-*", *_PER_FILE])
_ALL_BUT_PER_FILE = ",".join(f"-{name}" for name in _PER_FILE)


@dataclass(frozen=True)
class Unit:
    """The sources of one run of clang-tidy."""

    sources: list[Path]
    flags: list[str]
    has_precompiled_header: bool
    # Changes to the checks of .clang-tidy.
    checks: str = ""

    @staticmethod
    def parse(sources: list[Path], command: str) -> "Unit":
        words = shlex.split(command)[1:]
        flags = []
        while words:
            # Clang's build passes the precompiled header as pairs of `-Xclang WORD`.
            skipped = 2 if words[0] == "-Xclang" else _BUILD_ONLY.get(words[0], 0)
            # Each optimisation level would need a module of its own.
            if not skipped and not words[0].startswith("-O"):
                flags.append(words[0])
            del words[: skipped or 1]
        return Unit(sources, flags, "cmake_pch" in command)

    def files(self) -> set[Path]:
        """The sources and the project's headers that they reach."""
        folders = [Path(flag[2:]) for flag in self.flags if flag.startswith("-I")]
        return closure(self.sources, folders)

    def runs(self) -> list["Unit"]:
        """What it takes to apply every check to every source."""
        if len(self.sources) == 1:
            return [self]
        alone = [replace(self, sources=[file], checks=_ONLY_PER_FILE) for file in self.sources]
        return [replace(self, checks=_ALL_BUT_PER_FILE), *alone]

    def key(self, root: Path, versions: str) -> str:
        """Covers all that decides the result, but not where the checkout `root` lies."""
        files = self.files()
        folders = {folder for file in files for folder in file.parents}
        configs = {folder / ".clang-tidy" for folder in folders if folder.is_relative_to(root)}
        parts = [versions, self.checks, *map(str, self.sources), *self.flags]
        for file in sorted(filter(Path.exists, files | configs)):
            parts += [str(file), hashlib.sha256(file.read_bytes()).hexdigest()]
        return hashlib.sha256("\0".join(parts).replace(str(root), "").encode()).hexdigest()


def units_in(folder: Path, root: Path) -> list[Unit]:
    """Those that the build in `folder` makes of the sources of the checkout `root`."""
    units = {}
    for entry in json.loads((folder / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        names = [str(file)]
        if file.parent.suffix == ".unity":
            names = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
        sources = [(root / name).resolve() for name in names]
        if sources[0].is_relative_to(root) and not sources[0].is_relative_to(root / "build"):
            units[tuple(sources)] = Unit.parse(sources, entry["command"])
    return list(units.values())


def check(files: Sequence[Path], program: Path, build: Build) -> bool:
    """Checks the units of the sources among `files`, and each header in a unit that includes it."""
    known = [(unit, unit.files()) for unit in units_in(build.folder, ROOT)]
    chosen = [(unit, reached) for unit, reached in known if set(unit.sources) & set(files)]
    passed = True
    for file in files:
        if any(file in reached for _, reached in chosen):
            continue
        if includers := [(unit, reached) for unit, reached in known if file in reached]:
            chosen.append(min(includers, key=lambda includer: len(includer[1])))
        else:
            print(f"{file.relative_to(ROOT)}: no CMake target compiles this file")
            passed = False

    versions = f"{output_of([program, '--version'])} torch {build.torch.version}"
    # The version text names the host's processor, which does not matter.
    versions = "".join(line for line in versions.splitlines() if "Host CPU" not in line)
    results = CACHE / "clang-tidy"
    results.mkdir(parents=True, exist_ok=True)
    runs = [run for unit, _ in chosen for run in unit.runs()]
    stale = [run for run in runs if not (results / run.key(ROOT, versions)).exists()]
    say(f"clang-tidy: {len(stale)} runs to make, {len(runs) - len(stale)} unchanged")
    # The long runs go first, so that the short ones fill the gaps.
    stale.sort(key=lambda run: (run.checks == _ONLY_PER_FILE, -len(run.sources)))
    module = []
    if with_torch := next((run for run in stale if run.has_precompiled_header), None):
        module = module_flags(with_torch.flags, results / "modules")

    def check_unit(unit: Unit) -> bool:
        key = unit.key(ROOT, versions)
        if problems := findings(unit, program, module if unit.has_precompiled_header else []):
            print(problems, end="", flush=True)
        elif key == unit.key(ROOT, versions):  # An edit during the run voids the result.
            (results / key).touch()
        return not problems

    with ThreadPoolExecutor(parallel_jobs()) as pool:
        return all([*pool.map(check_unit, stale), passed])


def findings(unit: Unit, program: Path, module: Sequence[str]) -> str:
    """What clang-tidy reports, with the flags `module` if there are any. Empty if `unit` passes."""
    flags = [*unit.flags, *module]
    if module:
        # The project's macros mean nothing to the module, but each set would get a copy of it.
        names = re.findall(r"^-D(?!USE_|NDEBUG)(\w+)", "\n".join(unit.flags), re.MULTILINE)
        flags += [f"-fmodules-ignore-macro={name}" for name in names]
    # Some checks look only at the main file. So the sources are joined instead of included, and an
    # overlay puts the result in the place of the first.
    first = unit.sources[0]
    texts = [source.read_bytes() + b"\n" for source in unit.sources]
    with tempfile.TemporaryDirectory() as folder:
        joined, overlay = Path(folder, "joined.cpp"), Path(folder, "overlay.json")
        joined.write_bytes(b"".join(texts))
        roots = [{"type": "file", "name": str(first), "external-contents": str(joined)}]
        overlay.write_text(json.dumps({"version": 0, "use-external-names": False, "roots": roots}))
        options = ["--quiet", f"--vfsoverlay={overlay}", f"--checks={unit.checks}"]
        done = subprocess.run(
            [program, *options, first, "--", *flags], capture_output=True, text=True, check=False
        )
    if done.returncode == 0:
        return ""
    if module and (done.returncode != 1 or "[clang-diagnostic-error]" in done.stdout):
        # The module only saves time. An error of the compiler counts if it also occurs without.
        say(f"clang-tidy: {first.name} did not compile with LibTorch's module; trying without")
        return findings(unit, program, [])
    report = done.stdout or done.stderr or f"{first}: clang-tidy failed\n"
    return with_own_lines(report, unit.sources, [text.count(b"\n") for text in texts])


def with_own_lines(report: str, sources: Sequence[Path], lengths: Sequence[int]) -> str:
    """Turns each place in the joined `sources`, which have `lengths` lines, into one in its own."""

    def place(match: re.Match[str]) -> str:
        index, line = 0, int(match[1])
        while index + 1 < len(sources) and line > lengths[index]:
            index, line = index + 1, line - lengths[index]
        return f"{sources[index]}:{line}:"

    return re.sub(rf"{re.escape(str(sources[0]))}:(\d+):", place, report)
