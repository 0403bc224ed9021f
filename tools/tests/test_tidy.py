import unittest

from tools.tests.checkout import make_checkout
from tools.tidy import Unit

FILES = {
    ".clang-tidy": "",
    "src/a.cpp": '#include "a.h"',
    "src/a.h": "#include <isograd/deep.h>",
    "src/unrelated.h": "",
    "include/isograd/deep.h": "",
}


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
