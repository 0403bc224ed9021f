// A C++ worker named "cpp", which serves until the others shut down.

#include <isograd/isograd.h>

int main() {
  namespace rpc = isograd::rpc;
  const at::Tensor weight = at::arange(3.0).requires_grad_();
  rpc::register_function("weigh", [&](const at::Tensor& x) { return x * weight; });
  rpc::register_function("weight", [&] { return rpc::RRef(weight); });
  rpc::register_function("gradient", [&](std::int64_t context) {
    return isograd::dist_autograd::get_gradients(context).at(weight);
  });
  rpc::register_function("sum", [](const rpc::RRef<at::Tensor>& x) { return x.to_here().sum(); });
  rpc::register_function("describe", [](const std::map<std::string, std::vector<double>>& lists,
                                        std::optional<int> n) {
    return std::tuple(lists.begin()->first, lists.begin()->second.at(n.value_or(0)), !n);
  });
  rpc::init_rpc("cpp", isograd::init());
  rpc::shutdown();
}
