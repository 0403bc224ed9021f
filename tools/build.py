"""Configures and builds one folder under build/."""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import packages
from tools.environments import DEFAULT_TORCH, Torch
from tools.host import CACHE, ROOT, locked, output_of, parallel_jobs, run

TESTS = "ISOGRAD_BUILD_TESTS"
BENCHMARKS = "ISOGRAD_BUILD_BENCHMARKS"
PYTHON = "ISOGRAD_BUILD_PYTHON"
WARNINGS_AS_ERRORS = "ISOGRAD_WARNINGS_AS_ERRORS"

# The compiler on which the project is kept free of warnings.
_REFERENCE_GCC = "12"


@dataclass(frozen=True)
class Build:
    folder: Path
    torch: Torch
    sanitize: bool

    def make(self, targets: Sequence[str], options: Sequence[str] = ()) -> None:
        """Turns the CMake `options` on and builds `targets`.

        Options stay on, so that commands can take turns in the folder without undoing any work.
        """
        wanted = self._settings() | dict.fromkeys(options, "ON")
        with locked(self.folder):
            if not wanted.items() <= self._configured().items():
                defines = [f"-D{name}={value}" for name, value in wanted.items()]
                # Forgetting the library makes CMake look under Torch_ROOT again.
                where = ["-S", str(ROOT), "-B", str(self.folder), "-UISOGRAD_TORCH_LIBRARY"]
                (self.folder / "build.ninja").unlink(missing_ok=True)
                run(["cmake", "-G", "Ninja", "--no-warn-unused-cli", *where, *defines])
            run(["cmake", "--build", self.folder, f"-j{parallel_jobs()}", "--target", *targets])

    def environment(self) -> dict[str, str]:
        """The caller's environment, with this build's programs and Python package found first."""
        path = [str(self.folder / "bin"), str(self.torch.venv / "bin"), *os.get_exec_path()]
        modules = filter(None, [str(self.folder / "python/site"), os.environ.get("PYTHONPATH")])
        return {**os.environ, "PATH": os.pathsep.join(path), "PYTHONPATH": os.pathsep.join(modules)}

    def _settings(self) -> dict[str, str]:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_CXX_FLAGS_RELEASE": "-O1 -g1" if self.sanitize else "-O2 -DNDEBUG",
            "CMAKE_CXX_COMPILER_LAUNCHER": ";".join(_ccache()),
            "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
            "Python_EXECUTABLE": str(self.torch.venv / "bin/python"),
            "Torch_ROOT": str(self.torch.root),
            "ISOGRAD_SANITIZE": "ON" if self.sanitize else "OFF",
        }
        # With the torch that CI uses, a missing header must not leave the NCCL part out unnoticed.
        if (
            self.torch.venv == CACHE / "venv"
            and (self.torch.root / "lib/libtorch_cuda.so").exists()
        ):
            settings["ISOGRAD_NCCL"] = "ON"
        # Turning this on later compiles everything again, but a warning from a compiler or a torch
        # that is new to the project must not stop the demo.
        compiler_version = (output_of([*packages.compiler(), "-dumpversion"]) or "").strip()
        if compiler_version == _REFERENCE_GCC and self.torch.version == DEFAULT_TORCH:
            settings[WARNINGS_AS_ERRORS] = "ON"
        return settings

    def _configured(self) -> dict[str, str]:
        """CMake's cache, if the last configuration ran to its end."""
        cache = self.folder / "CMakeCache.txt"
        if not cache.exists() or not (self.folder / "build.ninja").exists():
            return {}
        return dict(re.findall(r"^(\w+):\w+=(.*)$", cache.read_text(), re.MULTILINE))


def _ccache() -> list[str]:
    """The compiler launcher. It carries its settings, so that a plain `ninja` gets them too."""
    if not shutil.which("ccache"):
        return []
    return [
        "env",
        f"CCACHE_DIR={CACHE / 'ccache'}",
        # These two let checkouts in different folders share results.
        f"CCACHE_BASEDIR={ROOT}",
        "CCACHE_NOHASHDIR=1",
        # Without the first two nothing that uses a precompiled header is cached; without the last
        # two, nothing that includes a header which CMake has only just written.
        "CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime",
        # Takes the headers from the compiler's dependency file, so a miss preprocesses only once.
        "CCACHE_DEPEND=1",
        # Hashes the precompiled header once, instead of once for each object.
        "CCACHE_INODECACHE=1",
        "ccache",
    ]
