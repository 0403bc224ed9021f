import json
import re
import unittest
from pathlib import Path
from unittest import mock

from tools.tests.checkout import make_checkout
from tools.tidy import Unit, findings, units_in, with_own_lines
from tools.torch_module import module_map

FILES = {
    ".clang-tidy": "",
    "src/a.cpp": '#include "a.h"',
    "src/a.h": "#include <isograd/deep.h>",
    "src/unrelated.h": "",
    "include/isograd/deep.h": "",
}


class UnitsTest(unittest.TestCase):
    def test_sources_that_are_compiled_as_one_are_checked_as_one_and_then_alone(self):
        unity = "build/library.unity/src.cpp"
        root = make_checkout(self, {unity: '#include "a.cpp"\n#include "b.cpp"\n'})
        compiled = (unity, "c.cpp", "build/generated.cpp")
        entries = [{"file": str(root / name), "command": "c++"} for name in compiled]
        (root / "build/compile_commands.json").write_text(json.dumps(entries))
        runs = [run for unit in units_in(root / "build", root) for run in unit.runs()]
        names = [[source.name for source in run.sources] for run in runs]
        self.assertEqual(names, [["a.cpp", "b.cpp"], ["a.cpp"], ["b.cpp"], ["c.cpp"]])

        together, alone, _, single = (run.checks.split(",") for run in runs)
        self.assertEqual(["-*", *(name.removeprefix("-") for name in together)], alone)
        self.assertEqual(single, [""])

    def test_a_finding_names_the_line_of_its_own_source(self):
        sources = [Path("/a.cpp"), Path("/b.cpp"), Path("/c.cpp")]
        report = "/a.cpp:3:1: /a.cpp:4:1: /a.cpp:6:2: /a.h:9:1:"
        self.assertEqual(
            with_own_lines(report, sources, [3, 2, 4]),
            "/a.cpp:3:1: /b.cpp:1:1: /c.cpp:1:2: /a.h:9:1:",
        )


class FindingsTest(unittest.TestCase):
    def findings(self, script):
        """With a shell script in the place of clang-tidy."""
        root = make_checkout(self, {"a.cpp": "", "tidy": f"#!/bin/sh\n{script}"})
        (root / "tidy").chmod(0o755)
        with mock.patch("tools.tidy.say"):
            return findings(Unit([root / "a.cpp"], [], True), root / "tidy", ["-fmodules"])

    def test_an_error_of_the_compiler_counts_only_if_it_also_occurs_without_the_module(self):
        fail = "echo '[clang-diagnostic-error]'; exit 1"
        self.assertEqual(self.findings(f'case "$*" in *-fmodules*) {fail};; esac'), "")
        self.assertEqual(self.findings(fail), "[clang-diagnostic-error]\n")

    def test_a_silent_crash_is_no_pass(self):
        self.assertIn("clang-tidy failed", self.findings("kill -KILL $$"))


class ModuleMapTest(unittest.TestCase):
    def test_only_headers_with_an_include_guard_become_submodules(self):
        headers = {
            "once.h": "#pragma once\n",
            "guarded.h": "/* Licence */\n#ifndef GUARDED\n#define GUARDED\n#endif\n",
            "table.h": "// #pragma once\nENTRY(a)\n",
            "lib/gcc/builtin.h": "#pragma once\n",
        }
        root = make_checkout(self, headers)
        text = module_map([root / name for name in headers])
        self.assertEqual(re.findall(r'(\w+\.h)"', text), ["contents.h", "once.h", "guarded.h"])


class CacheKeyTest(unittest.TestCase):
    def key(self, changes=None, flags="", versions="1"):
        """Each call uses a checkout in a new folder."""
        root = make_checkout(self, FILES | (changes or {}))
        source = root / "src/a.cpp"
        command = f"c++ -I{root}/include {flags} -o a.o -c {source}"
        return Unit.parse([source], command).key(root, versions)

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
