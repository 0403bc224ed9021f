"""Lets clang-tidy load LibTorch's headers from a Clang module instead of parsing them each time.

clang-tidy can neither write a precompiled header nor read GCC's, but it builds and caches a module
by itself. Each header is a submodule, so a source still sees only what it includes.
"""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tools import packages
from tools.host import DevError, locked, output_of

_CONTENTS = "#include <torch/torch.h>\n#include <gmock/gmock.h>\n"
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_GUARD = re.compile(r"^#pragma once|^#\s*ifndef\s+(\w+)\s+(#.*\s+){0,3}?#\s*define\s+\1\b", re.M)


def module_flags(torch_flags: Sequence[str], cache: Path) -> list[str]:
    """Describes the module in a folder under `cache`, and returns the flags that turn it on."""
    rule = output_of([*packages.compiler(), *torch_flags, "-M", "-x", "c++", "-"], _CONTENTS)
    if rule is None:
        raise DevError("the compiler could not list the headers of LibTorch and GoogleMock.")
    names = re.findall(r"/(?:\\ |[^\s\\])+", rule)
    text = module_map([Path(os.path.normpath(name.replace("\\ ", " "))) for name in names])
    folder = cache / hashlib.sha256(text.encode()).hexdigest()[:12]
    with locked(folder):
        if not (folder / "torch.modulemap").exists():
            folder.mkdir(exist_ok=True)
            (folder / "contents.h").write_text(_CONTENTS)
            (folder / "torch.modulemap").write_text(text)
    return [
        "-fmodules",
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={folder / 'torch.modulemap'}",
        f"-fmodules-cache-path={folder}",
        "-fmodules-validate-system-headers",
        # Under C++20's rules a submodule would not see the macros of the header that includes it,
        # which the C library's headers rely on.
        *("-Xclang", "-fno-cxx-modules"),
    ]


def module_map(headers: Sequence[Path]) -> str:
    """`contents.h` comes first, so that the headers are parsed in their usual order."""
    names = ["contents.h", *(str(file) for file in dict.fromkeys(headers) if _is_modular(file))]
    parts = [
        f'  explicit module h{index} {{ header "{name}" export * }}\n'
        for index, name in enumerate(names)
    ]
    return f"module torch [system] {{\n{''.join(parts)}}}\n"


def _is_modular(header: Path) -> bool:
    """One without an include guard may be meant for several uses. Clang replaces GCC's own."""
    text = _COMMENT.sub("", header.read_text(errors="replace"))
    return "/lib/gcc/" not in str(header) and _GUARD.search(text) is not None
