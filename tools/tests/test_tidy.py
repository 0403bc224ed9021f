import json
import unittest

from tools.tests.checkout import make_checkout
from tools.tidy import Unit, commands_in

FILES = {
    ".clang-tidy": "",
    "src/a.cpp": '#include "a.h"',
    "src/a.h": "#include <isograd/deep.h>",
    "src/unrelated.h": "",
    "include/isograd/deep.h": "",
}


class CommandsTest(unittest.TestCase):
    def test_sources_that_are_compiled_as_one_are_checked_apart(self):
        unit = "build/library.unity/src.cpp"
        root = make_checkout(self, {unit: '#include "a.cpp"\n\n#include "b.cpp"\n'})
        entries = [{"file": str(root / name), "command": name} for name in (unit, "c.cpp")]
        (root / "build/compile_commands.json").write_text(json.dumps(entries))
        commands = commands_in(root / "build", root)
        found = {file.name: command for file, command in commands.items()}
        self.assertEqual(found, {"a.cpp": unit, "b.cpp": unit, "c.cpp": "c.cpp"})


class CacheKeyTest(unittest.TestCase):
    def key(self, changes=None, flags="", versions="1"):
        """Each call uses a checkout in a new folder."""
        root = make_checkout(self, FILES | (changes or {}))
        source = root / "src/a.cpp"
        command = f"c++ -I{root}/include {flags} -o a.o -c {source}"
        return Unit.parse(source, command).key(root, versions)

    def test_ignores_what_cannot_change_the_result(self):
        self.assertEqual(self.key(), self.key())
        self.assertEqual(self.key(), self.key({"src/unrelated.h": "int x;"}))
        self.assertEqual(self.key(), self.key(flags="-Werror -include cmake_pch.hxx"))

    def test_follows_what_can(self):
        for file in ["src/a.cpp", "include/isograd/deep.h", ".clang-tidy", "src/.clang-tidy"]:
            with self.subTest(file=file):
                self.assertNotEqual(self.key(), self.key({file: FILES.get(file, "") + "\n"}))
        self.assertNotEqual(self.key(), self.key(flags="-DNDEBUG"))
        self.assertNotEqual(self.key(), self.key(versions="2"))
