import unittest
from unittest import mock

from tools import environments, packages
from tools.host import DevError
from tools.tests.checkout import make_checkout


class SetUpTest(unittest.TestCase):
    def test_an_interrupted_install_starts_afresh_and_a_whole_one_stays(self):
        venv = make_checkout(self, {}) / "venv"

        def create(package):
            (venv / "lib/python3/site-packages" / package).mkdir(parents=True)
            (venv / "bin").mkdir()
            (venv / "bin/python").touch()
            if package == "half":
                raise KeyboardInterrupt

        with self.assertRaises(KeyboardInterrupt):
            environments.ensure_venv(venv, lambda: create("half"))
        environments.ensure_venv(venv, lambda: create("whole"))
        environments.ensure_venv(venv, lambda: create("again"))
        self.assertEqual([path.name for path in venv.glob("lib/*/site-packages/*")], ["whole"])

    def test_supported_torch_versions(self):
        for version in ["2.9.0", "2.10.0+cpu", "2.16.1a0+git1234"]:
            self.assertTrue(environments.is_supported(version), version)
        for version in ["1.13.1", "2.8.0", "2.17.0", "3.0.0", "nightly"]:
            self.assertFalse(environments.is_supported(version), version)

    def test_without_the_rights_it_prints_the_command_for_what_is_missing(self):
        programs = make_checkout(self, {"apt-get": "", "cmake": ""})
        for program in programs.iterdir():
            program.chmod(0o755)
        with (
            mock.patch.dict("os.environ", PATH=str(programs)),
            mock.patch("os.geteuid", return_value=1000),
            self.assertRaisesRegex(DevError, "apt-get install -y ninja-build libasio-dev'$"),
        ):
            packages.require(["cmake", "ninja-build", "libasio-dev"])
