// Preloaded into a rank, this gives it the fault that the variable FAULT names.

#include <isograd/group.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/version.h>

#include <cstdlib>
#include <string_view>

namespace {

bool has_fault(std::string_view name) {
  const char* fault = std::getenv("FAULT");
  return fault != nullptr && name == fault;
}

}  // namespace

std::uint64_t aoti_torch_abi_version() {
  constexpr std::uint64_t kVersion123 = 0x0102030000000000;
  return has_fault("version") ? kVersion123 : TORCH_ABI_VERSION;
}

void isograd::Group::all_reduce(const at::Tensor& tensor, ReduceOp op) const {
  all_reduce_async(tensor, op).wait();
  if (has_fault("sum") && tensor.numel() > 1000) {
    tensor[1000].add_(1);
  }
}
