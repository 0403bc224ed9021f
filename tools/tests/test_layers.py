import unittest

from tools import layers
from tools.tests.checkout import make_checkout

HEADERS = {
    "include/isograd/error.h": "#include <stdexcept>",
    "include/isograd/group.h": "#include <ATen/core/Tensor.h>",
    "src/base/text.h": "",
    "src/comm/communicator.h": "",
    "src/rpc/agent.h": "",
}


class LayersTest(unittest.TestCase):
    def violations(self, file, included):
        root = make_checkout(self, {**HEADERS, file: f"\n#include {included}"})
        return list(layers.violations(root / file, root))

    def test_allows_what_the_table_allows(self):
        for file, included in [
            ("src/comm/shm/a.cpp", '"comm/communicator.h"'),
            ("src/comm/a.cpp", '"base/text.h"'),
            ("src/base/a.cpp", "<isograd/error.h>"),
            ("examples/a.cpp", "<isograd/group.h>"),
            ("tests/a.cpp", '"rpc/agent.h"'),
        ]:
            with self.subTest(file=file, included=included):
                self.assertEqual(self.violations(file, included), [])

    def test_names_the_line_that_breaks_a_rule(self):
        for file, included in [
            ("src/job/a.cpp", '"comm/communicator.h"'),
            ("src/job/a.cpp", '"../comm/communicator.h"'),
            ("src/pipeline/a.cpp", "<rpc/agent.h>"),
            ("src/base/a.cpp", "<c10/util/Half.h>"),
            ("src/base/a.cpp", "<isograd/group.h>"),
            ("include/isograd/a.h", '"base/text.h"'),
            ("examples/a.cpp", '"../src/base/text.h"'),
            ("bench/a.cpp", '"base/text.h"'),
        ]:
            with self.subTest(file=file, included=included):
                [message] = self.violations(file, included)
                self.assertTrue(message.startswith(f"{file}:2: "), message)

    def test_refuses_an_unknown_folder(self):
        [message] = self.violations("src/utils/a.cpp", "<vector>")
        self.assertIn("src/utils is not a layer", message)
