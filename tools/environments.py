"""Python environments in the cache. Nothing is ever installed into the user's own."""

import hashlib
import importlib.metadata
import re
import shutil
import site
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tools import packages
from tools.host import CACHE, DevError, locked, output_of, run, say

DEFAULT_TORCH = "2.14.1"
_OLDEST_TORCH = (2, 9)
_NEWEST_TORCH = (2, 16)
SUPPORTED_TORCH = "{}.{} to {}.{}".format(*_OLDEST_TORCH, *_NEWEST_TORCH)


@dataclass(frozen=True)
class Torch:
    """A torch package, and a virtual environment that can import it."""

    version: str
    root: Path
    venv: Path


def is_supported(torch_version: str) -> bool:
    match = re.match(r"(\d+)\.(\d+)", torch_version)
    return match is not None and _OLDEST_TORCH <= (int(match[1]), int(match[2])) <= _NEWEST_TORCH


def find_torch(version: str | None) -> Torch:
    """The given version; by default the active environment's torch, or else `DEFAULT_TORCH`."""
    if version is None and (active := _active_torch()):
        return active
    version = version or DEFAULT_TORCH
    venv = CACHE / ("venv" if version == DEFAULT_TORCH else f"venv-torch-{version}")
    _install(venv, [f"torch=={version}", "numpy"], proof=f"torch-{version}*.dist-info")
    return Torch(version, _site_packages(venv) / "torch", venv)


def tool_folder(name: str, requirements: Sequence[str]) -> Path:
    """The folder of programs of an environment that holds just `requirements`."""
    venv = CACHE / f"{name}-{_digest(requirements)}"
    _install(venv, requirements)
    return venv / "bin"


def add_packages(torch: Torch, requirements: Sequence[str]) -> None:
    """Installs `requirements` beside `torch`, into the environment that lies in the cache."""
    python = torch.venv / "bin/python"
    done = torch.venv / f"added-{_digest(requirements)}"
    with locked(torch.venv):
        if done.exists():
            return
        say(f"installing {' '.join(requirements)} into {torch.venv}")
        if output_of([python, "-I", "-m", "pip", "--version"]) is None:
            packages.require([packages.VENV])
            run([python, "-I", "-m", "ensurepip"])
        run([python, "-I", "-m", "pip", "install", "--quiet", *requirements])
        done.touch()


def side_package(torch: Torch, requirement: str) -> Path:
    """A folder with only this package, for one whose mere presence would change others' ways."""
    folder = torch.venv / f"side-{_digest([requirement])}"
    with locked(torch.venv):
        if not (folder / "installed").exists():
            say(f"installing {requirement} into {folder}")
            flags = ["--quiet", "--no-deps", "--no-build-isolation", "--upgrade", "--target"]
            run(
                [
                    torch.venv / "bin/python",
                    "-I",
                    "-m",
                    "pip",
                    "install",
                    *flags,
                    folder,
                    requirement,
                ]
            )
            (folder / "installed").touch()
    return folder


def ensure_venv(venv: Path, create: Callable[[], None], proof: str = "*") -> None:
    """Calls `create` unless `venv` is whole and has a package that matches the glob `proof`.

    A virtual environment cannot be made elsewhere and renamed, so a marker tells an unfinished one.
    """
    unfinished = venv.with_name(f"{venv.name}.unfinished")
    with locked(venv):
        if (
            not unfinished.exists()
            and (venv / "bin/python").exists()
            and any(venv.glob(f"lib/python*/site-packages/{proof}"))
        ):
            return
        unfinished.touch()
        shutil.rmtree(venv, ignore_errors=True)
        create()
        unfinished.unlink()


def _install(venv: Path, requirements: Sequence[str], proof: str = "*") -> None:
    def create() -> None:
        packages.require([packages.VENV])
        say(f"installing {' '.join(requirements)} into {venv}")
        # A nested ./dev runs on the Python of a cached environment, which may be this one.
        run([Path(sys.executable).resolve(), "-m", "venv", venv])
        # With -I, packages on PYTHONPATH do not count as installed.
        run([venv / "bin/python", "-I", "-m", "pip", "install", *requirements])

    ensure_venv(venv, create, proof)


def _active_torch() -> Torch | None:
    try:
        package = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    root = Path(str(package.locate_file("torch")))
    if not is_supported(package.version):
        say(f"not using the active torch {package.version}: isograd supports {SUPPORTED_TORCH}")
        return None
    if not (root / "lib/libtorch_cpu.so").exists() or not (root / "include").exists():
        say(f"not using the active torch: {root} lacks LibTorch or its headers")
        return None
    prefix = Path(sys.prefix).resolve()
    return Torch(package.version, root, prefix if prefix.parent == CACHE else _layer())


def _layer() -> Path:
    """An environment that sees the active one's packages and can take more of its own."""
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    venv = CACHE / f"layer-{_digest([sys.executable, *folders])}"

    def create() -> None:
        run([sys.executable, "-m", "venv", "--without-pip", venv])
        lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
        (_site_packages(venv) / "active.pth").write_text("".join(lines))

    ensure_venv(venv, create)
    return venv


def _site_packages(venv: Path) -> Path:
    for folder in venv.glob("lib/python*/site-packages"):
        return folder
    raise DevError(f"{venv} has no site-packages folder. Delete it and try again.")


def _digest(words: Sequence[str]) -> str:
    return hashlib.sha256("\0".join(words).encode()).hexdigest()[:12]
