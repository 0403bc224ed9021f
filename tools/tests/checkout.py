import tempfile
import unittest
from pathlib import Path


def make_checkout(test: unittest.TestCase, files: dict[str, str]) -> Path:
    """A folder that holds `files` until the end of `test`."""
    folder = tempfile.TemporaryDirectory()
    test.addCleanup(folder.cleanup)
    root = Path(folder.name).resolve()
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root
