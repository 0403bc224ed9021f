#include "comm/c10d/process_group_factory.h"

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <filesystem>

#include "base/text.h"

namespace isograd {
namespace {

std::array<std::atomic<const ProcessGroupFactory*>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> factories;

/// Loads libisograd_cuda.so from this library's folder, which registers its factory. Returns why
/// that failed, or an empty string.
std::string load_cuda_factory() {
  Dl_info own{};
  ::dladdr(&factories, &own);
  const auto path = std::filesystem::path(own.dli_fname).replace_filename("libisograd_cuda.so");
  if (!std::filesystem::exists(path)) {
    return "isograd was built without NCCL (see ISOGRAD_NCCL)";
  }
  return ::dlopen(path.c_str(), RTLD_NOW) == nullptr ? ::dlerror() : "";
}

}  // namespace

void register_factory(c10::DeviceType type, const ProcessGroupFactory& factory) {
  factories.at(static_cast<std::size_t>(type)) = &factory;
}

const ProcessGroupFactory* find_factory(c10::DeviceType type, std::string& why_not) {
  if (type == c10::kCUDA) {
    static const std::string problem = load_cuda_factory();
    why_not = problem;
  } else {
    why_not = text("isograd has no process group for ", type);
  }
  return factories.at(static_cast<std::size_t>(type));
}

}  // namespace isograd
