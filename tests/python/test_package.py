"""The C++ library that comes with the Python package. tests/package builds programs with it."""

import subprocess
from pathlib import Path

import isograd


def test_cmake_finds_the_library_under_cmake_prefix_path(tmp_path):
    consumer = Path(__file__).parents[1] / "package/consumer"
    prefix = f"-DCMAKE_PREFIX_PATH={isograd.cmake_prefix_path}"
    subprocess.run(["cmake", "-G", "Ninja", "-S", consumer, "-B", tmp_path, prefix], check=True)
    found = f"isograd_DIR:PATH={isograd.cmake_prefix_path}/isograd\n"
    assert found in (tmp_path / "CMakeCache.txt").read_text()
