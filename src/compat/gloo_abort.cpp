#include "compat/gloo_abort.h"

#include <dlfcn.h>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <typeinfo>

namespace isograd {
namespace {

/// Stands for `gloo::transport::Pair`, the connection to one other rank.
struct GlooPair {
  virtual ~GlooPair() = default;
};

/// LibTorch may not ship Gloo's headers, and these member functions are not all public.
template <typename Function>
Function* gloo_function(const char* mangled) {
  return reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, mangled));
}

const auto& contexts_of(c10d::ProcessGroupGloo& group) {
  struct Access : c10d::ProcessGroupGloo {
    static auto list() { return &Access::contexts_; }
  };
  return group.*Access::list();
}

}  // namespace

bool abort_gloo(c10d::Backend& group) {
  auto* const pair_of =
      gloo_function<GlooPair*&(gloo::Context*, int)>("_ZN4gloo7Context7getPairEi");
  auto* const fail = gloo_function<std::exception_ptr(GlooPair*, const std::string&)>(
      "_ZN4gloo9transport3tcp4Pair23signalExceptionExternalERKNSt7__cxx1112basic_stringIcSt11char_"
      "traitsIcESaIcEEE");
  if (pair_of == nullptr || fail == nullptr) {
    return false;
  }
  for (const auto& context : contexts_of(static_cast<c10d::ProcessGroupGloo&>(group))) {
    for (int rank = 0; rank < group.getSize(); ++rank) {
      GlooPair* pair = rank == group.getRank() ? nullptr : pair_of(context.get(), rank);
      if (pair == nullptr) {
        continue;
      }
      if (!std::string_view(typeid(*pair).name()).starts_with("N4gloo9transport3tcp")) {
        return false;
      }
      fail(pair, "The job has failed.");
    }
  }
  return true;
}

}  // namespace isograd
