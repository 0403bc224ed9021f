"""The check that the installed torch is the one that isograd was built against."""

import os
import subprocess
import sys

import pytest

from _isograd_build import TORCH_VERSION


@pytest.mark.parametrize("version", ["2.8.0+cpu", f"{TORCH_VERSION}0"])
def test_another_torch_is_refused_before_anything_is_loaded(tmp_path, version):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    (tmp_path / "torch/version.py").write_text(f"__version__ = {version!r}")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = subprocess.run(
        [sys.executable, "-c", "import isograd"],
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert f"ImportError: isograd was built against torch {TORCH_VERSION}, but" in done.stderr
    assert f"holds torch {version}." in done.stderr
    assert "--no-build-isolation" in done.stderr
