"""Finds the torch that isograd's native code needs.

It lies outside the package so that the `isograd` command starts without importing torch.
"""

import importlib.util
import os
import re
import runpy
import signal
import sys
from pathlib import Path

from _isograd_build import TORCH_VERSION


def find_torch() -> Path:
    """The folder of the torch that `import torch` gives. Raises unless isograd was built for it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError(f"isograd needs torch {TORCH_VERSION}, but no torch is installed.")
    folder = Path(spec.origin).parent
    version = runpy.run_path(str(folder / "version.py"))["__version__"]
    # The CPU and GPU builds of one release share a binary interface.
    if not re.match(rf"{re.escape(TORCH_VERSION)}(?!\d)", version):
        raise ImportError(
            f"isograd was built against torch {TORCH_VERSION}, but {folder} holds torch {version}. "
            f"Install torch=={TORCH_VERSION}, or build isograd against the torch that you have:\n"
            "  pip install scikit-build-core cmake ninja\n"
            "  pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall "
            "<isograd's source>"
        )
    return folder


def run_command() -> None:
    """Replaces this process with the native `isograd` program."""
    try:
        torch = find_torch()
    except ImportError as error:
        sys.exit(str(error))
    site = Path(__file__).parent
    # The program itself finds only a torch that lies beside the package.
    if torch.parent != site:
        folders = filter(None, [str(torch / "lib"), os.environ.get("LD_LIBRARY_PATH")])
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(folders)
    # Python ignores these, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(site / "isograd/bin/isograd", ["isograd", *sys.argv[1:]])
