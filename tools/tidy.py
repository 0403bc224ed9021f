"""Runs clang-tidy, and remembers by their content the files that passed."""

import hashlib
import json
import re
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tools.build import Build
from tools.host import CACHE, ROOT, output_of, parallel_jobs, say
from tools.includes import closure

# Flags that are for the build alone, and how many words each takes. The precompiled header is
# among them: only the compiler that wrote it can read it.
_BUILD_ONLY = {"-o": 2, "-c": 2, "-include": 2, "-Winvalid-pch": 1, "-Werror": 1}


@dataclass(frozen=True)
class Unit:
    """A translation unit."""

    source: Path
    flags: list[str]
    # The source and the project's headers that it reaches.
    files: set[Path]

    @staticmethod
    def parse(source: Path, command: str) -> "Unit":
        words = shlex.split(command)[1:]
        flags = []
        while words:
            # Clang's build passes the precompiled header as pairs of `-Xclang WORD`.
            skipped = 2 if words[0] == "-Xclang" else _BUILD_ONLY.get(words[0], 0)
            if not skipped:
                flags.append(words[0])
            del words[: skipped or 1]
        folders = [Path(flag[2:]) for flag in flags if flag.startswith("-I")]
        return Unit(source, flags, closure(source, folders))

    def key(self, root: Path, versions: str) -> str:
        """Covers all that decides the result, but not where the checkout `root` lies."""
        configs = {
            folder / ".clang-tidy"
            for file in self.files
            for folder in file.parents
            if folder.is_relative_to(root) and (folder / ".clang-tidy").exists()
        }
        parts = [versions, str(self.source), *self.flags]
        for file in sorted(self.files | configs):
            parts += [str(file), hashlib.sha256(file.read_bytes()).hexdigest()]
        return hashlib.sha256("\0".join(parts).replace(str(root), "").encode()).hexdigest()


def commands_in(folder: Path, root: Path) -> dict[Path, str]:
    """By source. One that is compiled with others gets their command, to be checked alone."""
    commands = {}
    for entry in json.loads((folder / "compile_commands.json").read_text()):
        file = Path(entry["file"])
        names = [str(file)]
        if file.parent.suffix == ".unity":
            names = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
        commands.update({(root / name).resolve(): entry["command"] for name in names})
    return commands


def check(files: Sequence[Path], program: Path, build: Build) -> bool:
    """Checks the sources among `files`, and each header through a source that includes it."""
    commands = commands_in(build.folder, ROOT)
    known = [Unit.parse(path, command) for path, command in commands.items() if _is_ours(path)]

    units = [unit for unit in known if unit.source in files]
    passed = True
    for file in files:
        if any(file in unit.files for unit in units):
            continue
        if includers := [unit for unit in known if file in unit.files]:
            units.append(min(includers, key=lambda unit: len(unit.files)))
        else:
            print(f"{file.relative_to(ROOT)}: no CMake target compiles this file")
            passed = False

    versions = f"{output_of([program, '--version'])} torch {build.torch.version}"
    # The version text names the host's processor, which does not matter.
    versions = "".join(line for line in versions.splitlines() if "Host CPU" not in line)
    results = CACHE / "clang-tidy"
    results.mkdir(parents=True, exist_ok=True)
    stale = [unit for unit in units if not (results / unit.key(ROOT, versions)).exists()]
    say(f"clang-tidy: {len(stale)} to check, {len(units) - len(stale)} unchanged")

    def check_unit(unit: Unit) -> bool:
        key = unit.key(ROOT, versions)
        done = subprocess.run(
            [program, "--quiet", unit.source, "--", *unit.flags],
            cwd=build.folder,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            print(done.stdout or done.stderr, end="", flush=True)
        elif key == unit.key(ROOT, versions):  # An edit during the run voids the result.
            (results / key).touch()
        return done.returncode == 0

    with ThreadPoolExecutor(parallel_jobs()) as pool:
        return all([*pool.map(check_unit, stale), passed])


def _is_ours(source: Path) -> bool:
    return source.is_relative_to(ROOT) and not source.is_relative_to(ROOT / "build")
