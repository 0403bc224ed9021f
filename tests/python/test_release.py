"""What was released still works. See tests/release/README.md."""

import hashlib
import runpy
import subprocess
import sys
import types
from pathlib import Path

import pytest

import isograd
import signatures
from ranks import run_ranks

RELEASE = Path(__file__).parents[1] / "release"


def test_the_released_files_are_unedited():
    lines = (RELEASE / "SHA256SUMS").read_text().splitlines()
    wanted = {name: digest for digest, name in map(str.split, lines)}
    files = [*RELEASE.glob("*.py"), *RELEASE.glob("*.txt"), *RELEASE.glob("cpp/*")]
    found = {
        str(file.relative_to(RELEASE)): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
        if file.name != "CMakeLists.txt"
    }
    assert found == wanted, "These files stand for users' programs. Change the library, not them."


def test_the_python_program_passes(tmp_path):
    def rank_main(_rank):
        sys.argv[1:] = [str(tmp_path)]
        runpy.run_path(str(RELEASE / "program.py"), run_name="__main__")

    run_ranks(3, rank_main, backend=None, deadline=240)


def test_the_commands_and_the_cpp_program_pass(tmp_path):
    subprocess.run([sys.executable, RELEASE / "commands.py", tmp_path], check=True)


def test_every_released_signature_holds():
    snapshot = (RELEASE / "signatures.txt").read_text().splitlines()
    assert signatures.breaks(isograd, snapshot) == []


SAMPLE = """
import dataclasses, enum
__all__ = ["Error", "Failure", "Kind", "Model", "Result", "call", "constant", "forward"]
constant = 1
def call(a, b=1, *, c=2): ...
def forward(a, *args, **kwargs): ...
class Error(RuntimeError): ...
class Failure(Error, ValueError): ...
class Kind(enum.Enum):
    FIRST = 1
@dataclasses.dataclass
class Result:
    ok: bool
class _Base: ...
class Model(_Base):
    def __init__(self, size): ...
    def __len__(self): ...
    def step(self, optimizer=dict): ...
    @classmethod
    def convert(cls): ...
    sync = property(len, len)
    name = property(len)
"""


def breaks_after(old, new):
    def package_of(source):
        package = types.ModuleType("sample")
        exec(source, vars(package))
        return package

    assert SAMPLE.count(old) == 1
    snapshot = signatures.describe(package_of(SAMPLE))
    return signatures.breaks(package_of(SAMPLE.replace(old, new)), snapshot)


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        pytest.param('"call", ', "", "call", id="name not exported"),
        pytest.param("constant = 1", "def constant(): ...", "constant", id="value to function"),
        pytest.param("(a, b=1, *", "(a, *", "call", id="parameter removed"),
        pytest.param("(a, b=1, *", "(x, b=1, *", "call", id="parameter renamed"),
        pytest.param("(a, b=1, *", "(b=1, a=0, *", "call", id="parameters reordered"),
        pytest.param("(a, b=1, *", "(a, x=0, b=1, *", "call", id="parameter moved by a new one"),
        pytest.param("b=1, *", "*, b=1", "call", id="made keyword-only"),
        pytest.param("(a, b=1", "(a, /, b=1", "call", id="made positional-only"),
        pytest.param("b=1", "b=2", "call", id="default changed"),
        pytest.param("=dict", "=list", "Model.step", id="default class changed"),
        pytest.param("c=2", "c", "call", id="default removed"),
        pytest.param("c=2", "x=2", "call", id="keyword renamed"),
        pytest.param("c=2", "c=2, x", "call", id="required parameter added"),
        pytest.param("*args, ", "", "forward", id="args removed"),
        pytest.param("*args", "x=0, *args", "forward", id="args moved"),
        pytest.param(", **kwargs", "", "forward", id="kwargs removed"),
        pytest.param("self, size", "self, length", "Model.__init__", id="constructor changed"),
        pytest.param("def step", "def _step", "Model.step", id="method removed"),
        pytest.param("def __len__", "def length", "Model.__len__", id="special method removed"),
        pytest.param("@classmethod", "", "Model.convert", id="class method to method"),
        pytest.param("(len, len)", "(len)", "Model.sync", id="setter removed"),
        pytest.param("name = property(len)", "name = len", "Model.name", id="property to method"),
        pytest.param("ok: bool", "_ok: bool", "Result.ok", id="field removed"),
        pytest.param("FIRST", "SECOND", "Kind.FIRST", id="enum member removed"),
        pytest.param("(Error, ValueError)", "(Error)", "Failure", id="built-in base removed"),
        pytest.param("(Error, V", "(RuntimeError, V", "Failure", id="own base removed"),
    ],
)
def test_a_break_is_found(old, new, culprit):
    assert any(f"sample.{culprit}" in problem for problem in breaks_after(old, new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param('"forward"]', '"forward", "enum_"]; enum_ = 1', id="name"),
        pytest.param("b=1, *", "b=1, x=0, *", id="last positional parameter"),
        pytest.param("c=2", "x=0, c=2", id="keyword"),
        pytest.param("*args", "*args, x=0", id="keyword after args"),
        pytest.param("*, c=2", "c=2", id="keyword by position"),
        pytest.param("(a, b=1", "(a=0, b=1", id="default"),
        pytest.param("name = property(len)", "name = property(len, len)", id="setter"),
        pytest.param("ok: bool", "ok: bool; more: int = 0", id="field"),
        pytest.param("(RuntimeError)", "(NotImplementedError)", id="base in between"),
        pytest.param(
            "class _Base: ...\nclass Model(_Base):\n    def __init__(self, size): ...",
            "class _Base:\n    def __init__(self, size): ...\nclass Model(_Base):",
            id="method moved to a base",
        ),
    ],
)
def test_an_addition_is_no_break(old, new):
    assert breaks_after(old, new) == []
