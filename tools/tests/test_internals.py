import unittest

from tools import internals
from tools.tests.checkout import make_checkout

USES = (
    "seen.insert(tensor.unsafeGetTensorImpl());",
    "std::set<const c10::TensorImpl*> seen;",
    "return tensor._is_zerotensor();",
    "at::detail::createCPUGenerator(0);",
    "c10::impl::VirtualGuardImpl guard(type);",
    "autograd::impl::gradient_edge(root);",
    "torch::autograd::Engine::get_default_engine();",
    "autograd::get_current_graph_task_id();",
    "at::sequence_number::peek();",
    'name.starts_with("pt_autograd");',
    "keys.has(c10::DispatchKey::Python);",
    "const auto keys = tensor.key_set();",
    "const at::AutoDispatchBelowADInplaceOrView guard;",
    "const at::ThreadLocalStateGuard guard(state);",
    "template struct Access<&Storage::flag_>;",
    "return module.*&Derived::parameters_;",
    "namespace gloo {",
    'connect("tcp://host", tensor.unsafeGetTensorImpl());',
)


class InternalsTest(unittest.TestCase):
    def violations(self, file, line):
        root = make_checkout(self, {file: f"\n{line}\n"})
        return list(internals.violations(root / file, root))

    def test_names_the_line_of_each_use(self):
        for file in ("src/comm/shm/a.h", "python/csrc/a.cpp"):
            for line in USES:
                with self.subTest(file=file, line=line):
                    (message,) = self.violations(file, line)
                    self.assertIn(f"{file}:2: ", message)

    def test_allows_any_use_in_compat_and_in_tests(self):
        for file in ("src/compat/a.cpp", "tests/device/a.cpp"):
            with self.subTest(file=file):
                self.assertEqual(self.violations(file, "\n".join(USES)), [])

    def test_allows_the_public_interface_and_comments(self):
        for line in (
            "at::_foreach_copy_(to, sparse._values());",
            "class Backend final : public c10d::Backend {",
            "isograd::detail::helper();",
            "id_of(tensor);  // Its TensorImpl, as unsafeGetTensorImpl gives it.",
        ):
            with self.subTest(line=line):
                self.assertEqual(self.violations("src/comm/a.cpp", line), [])
