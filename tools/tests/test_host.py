import unittest
from unittest import mock

from tools.host import DevError, phase
from tools.tests.checkout import make_checkout


class PhaseTest(unittest.TestCase):
    def test_a_phase_that_fails_is_in_the_table_too(self):
        table = make_checkout(self, {}) / "times"
        with (
            mock.patch.dict("os.environ", ISOGRAD_PHASE_TIMES=str(table)),
            mock.patch("sys.stderr"),
        ):
            with phase("the build"):
                pass
            with self.assertRaises(DevError), phase("the tests"):
                raise DevError
        self.assertRegex(table.read_text(), r"^the build\t\d+\t\d+\nthe tests\t\d+\t\d+\n$")
