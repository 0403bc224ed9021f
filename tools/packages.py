"""Installs the system packages that are missing.

A package counts as present if what it provides is, wherever that came from.
"""

import importlib.util
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from tools.host import DevError, output_of, run, say

BUILD = (
    "g++",
    "cmake",
    "ninja-build",
    "ccache",
    "libasio-dev",
    "nlohmann-json3-dev",
    "libcli11-dev",
    "libxxhash-dev",
    "libssl-dev",
)
GTEST = ("libgtest-dev", "libgmock-dev")
MPI = ("libopenmpi-dev", "openmpi-bin")
# Only the tests of several hosts need these.
HOSTS = (
    "iproute2",
    "libmpich-dev",
    "mpich",
    "munge",
    "pkgconf",
    "slurm-client",
    "slurmctld",
    "slurmd",
)
PYTHON_HEADERS = f"python3.{sys.version_info.minor}-dev"
VENV = f"python3.{sys.version_info.minor}-venv"

_PROGRAMS = {
    "cmake": "cmake",
    "ninja-build": "ninja",
    "ccache": "ccache",
    "openmpi-bin": "mpirun",
    "iproute2": "ip",
    "mpich": "mpirun.mpich",
    "munge": "munged",
    "pkgconf": "pkg-config",
    "slurm-client": "srun",
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
}
_HEADERS = {
    "g++": "version",
    "libasio-dev": "asio.hpp",
    "nlohmann-json3-dev": "nlohmann/json.hpp",
    "libcli11-dev": "CLI/CLI.hpp",
    "libxxhash-dev": "xxhash.h",
    "libssl-dev": "openssl/hmac.h",
    "libgtest-dev": "gtest/gtest.h",
    "libgmock-dev": "gmock/gmock.h",
}


def compiler() -> list[str]:
    """The C++ compiler that CMake will pick."""
    return shlex.split(os.environ.get("CXX") or "c++")


def require(packages: Sequence[str]) -> None:
    """Installs those of `packages` that are missing, or raises with the command that does."""
    missing = [package for package in packages if not _is_present(package)]
    if not missing:
        return
    names = " ".join(missing)
    if not shutil.which("apt-get"):
        # CMake downloads the libraries that it cannot find, and names any other gap.
        say(f"this system has no apt-get, and lacks what Debian calls: {names}")
        return
    as_root = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if as_root and output_of([*as_root, "true"]) is None:
        raise DevError(
            "some system packages are missing. Install them, then try again:\n"
            f"  sudo sh -c 'apt-get update && apt-get install -y {names}'"
        )
    say(f"installing {names}")
    apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]
    try:
        run([*apt, "update"])
    except DevError:
        say("going on, because the source that failed may not be needed")
    run([*apt, "install", "-y", "--no-install-recommends", *missing])


def _is_present(package: str) -> bool:
    if package in _PROGRAMS:
        return shutil.which(_PROGRAMS[package]) is not None
    if package == VENV:
        return importlib.util.find_spec("ensurepip") is not None
    if package == PYTHON_HEADERS:
        return Path(sysconfig.get_path("include"), "Python.h").exists()
    if package == "libopenmpi-dev":
        return _finds_header(["mpicxx"], "mpi.h")
    if package == "libmpich-dev":
        return output_of(["pkg-config", "--exists", "mpich"]) is not None
    return _finds_header(compiler(), _HEADERS[package])


def _finds_header(command: Sequence[str], header: str) -> bool:
    probe = f"#if !__has_include(<{header}>)\n#error\n#endif\n"
    return output_of([*command, "-E", "-x", "c++", "-"], probe) is not None
