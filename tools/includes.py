"""Reads the `#include` lines of C++ files."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

CPP_SUFFIXES = (".cpp", ".h")

_INCLUDE = re.compile(r'\s*#\s*include\s*[<"]([^>"]+)[>"]')


def includes_of(file: Path) -> Iterator[tuple[int, str]]:
    """The line number and name of each include, whatever `#if` surrounds it."""
    for number, line in enumerate(file.read_text(errors="replace").splitlines(), start=1):
        if match := _INCLUDE.match(line):
            yield number, match[1]


def locate(name: str, includer: Path, folders: Sequence[Path]) -> Path | None:
    """The file that an include names, if it lies beside `includer` or in one of `folders`."""
    candidates = (folder / name for folder in (includer.parent, *folders))
    return next((path.resolve() for path in candidates if path.is_file()), None)


def closure(sources: Sequence[Path], folders: Sequence[Path]) -> set[Path]:
    """`sources`, and every file that `locate` finds by following includes from them."""
    found = set(sources)
    pending = list(sources)
    while pending:
        file = pending.pop()
        for _, name in includes_of(file):
            header = locate(name, file, folders)
            if header and header not in found:
                found.add(header)
                pending.append(header)
    return found
