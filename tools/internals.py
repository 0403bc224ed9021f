"""Checks that only src/compat uses the internals of LibTorch."""

import re
from collections.abc import Iterator
from pathlib import Path

_CHECKED = ("src", "python/csrc")
_HOME = "src/compat"

_INTERNALS = re.compile(
    "|".join(
        (
            # What lies behind a tensor or a storage.
            r"\bunsafe(Get|Release)\w*Impl\b",
            r"\b(Tensor|Storage)Impl\b",
            r"\b(_unsafe_get_target|_is_zerotensor|_set_conj|_set_neg|_setAsync)\b",
            # Namespaces that LibTorch keeps for itself.
            r"\b(at|c10|torch|autograd|profiler)::(detail|impl)\b",
            # The autograd engine and its threads.
            r"\bautograd::Engine\b",
            r"\bget_current_(graph_task\w*|node)\b",
            r"\bsequence_number::",
            r"\bpt_autograd",
            # The dispatcher's keys, and the thread-local state that selects them.
            r"\bDispatchKey\w*",
            r"\bkey_set\(",
            r"\bAutoDispatch\w+",
            r"\bThreadLocalState\w*",
            # Ways around access control, and declarations that stand in for Gloo's.
            r"\btemplate (struct|class) \w+<&",
            r"\.\*&\w+::",
            r"\bnamespace gloo\b",
        )
    )
)
# Strings are matched too, so that the // of an address does not start a comment.
_STRING_OR_COMMENT = re.compile(r'("(?:\\.|[^"\\])*")|//.*')


def violations(file: Path, root: Path) -> Iterator[str]:
    """A message for each line of `file` that uses an internal where the checkout allows none."""
    name = file.relative_to(root)
    if name.is_relative_to(_HOME) or not any(map(name.is_relative_to, _CHECKED)):
        return
    for number, line in enumerate(file.read_text().splitlines(), start=1):
        if use := _INTERNALS.search(_STRING_OR_COMMENT.sub(r"\1", line)):
            yield (
                f"{name}:{number}: {use[0]} is internal to LibTorch. "
                f"Wrap it in {_HOME}, with a test in tests/compat."
            )
