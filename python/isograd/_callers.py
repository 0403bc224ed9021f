"""Tells which library has called, where one needs an answer of its own and has no hook for it."""

import sys


def called_by(package: str, depth: int = 1) -> bool:
    """Whether one of the nearest `depth` callers of the calling function is in `package`."""
    frame = sys._getframe(1).f_back
    for _ in range(depth):
        if frame is None:
            break
        if f"{frame.f_globals.get('__name__')}.".startswith(f"{package}."):
            return True
        frame = frame.f_back
    return False
