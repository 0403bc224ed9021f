"""The kernel's record of this process's highest resident size."""

import ctypes
import gc
import re
from pathlib import Path


def _status(field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    assert found is not None
    return 1024 * int(found[1])


class Peak:
    def __init__(self) -> None:
        """Hands freed memory back to the system, and resets the record."""
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        self._before = _status("VmRSS")

    def extra_bytes(self) -> int:
        """The peak since then, less the size at that moment."""
        return _status("VmHWM") - self._before
