// The library has no switch for its synchronisation. This program defines the functions that order
// streams a second time, and the dynamic linker binds the library's calls to these definitions.
// Each passes the call on to the library's own unless its safeguard has been omitted.

#include <dlfcn.h>

#include <atomic>
#include <stdexcept>

#include "device/rig.h"
#include "device/streams.h"

namespace isograd {
namespace {

std::atomic<unsigned> omitted_safeguards{0};

unsigned bit_of(Safeguard safeguard) {
  return 1U << static_cast<unsigned>(safeguard);
}

bool applies(Safeguard safeguard) {
  return (omitted_safeguards & bit_of(safeguard)) == 0;
}

/// The library's definition of the function that this program defines as `own`.
template <typename Function>
Function* hidden_by(Function* own) {
  Dl_info symbol{};
  ::dladdr(reinterpret_cast<void*>(own), &symbol);
  void* hidden = symbol.dli_sname == nullptr ? nullptr : ::dlsym(RTLD_NEXT, symbol.dli_sname);
  if (hidden == nullptr) {
    throw std::logic_error("This program and the library do not both export a stream function.");
  }
  return reinterpret_cast<Function*>(hidden);
}

}  // namespace

void testing::omit_for_test(Safeguard safeguard) {
  omitted_safeguards |= bit_of(safeguard);
}

void synchronize(c10::Stream stream, Safeguard reason) {
  static auto* const library = hidden_by(synchronize);
  if (applies(reason)) {
    library(stream, reason);
  }
}

void wait_event(c10::Stream stream, const c10::Event& event, Safeguard reason) {
  static auto* const library = hidden_by(wait_event);
  if (applies(reason)) {
    library(stream, event, reason);
  }
}

void record_stream(const at::Tensor& tensor, c10::Stream stream) {
  static auto* const library = hidden_by<void(const at::Tensor&, c10::Stream)>(record_stream);
  if (applies(Safeguard::Memory)) {
    library(tensor, stream);
  }
}

}  // namespace isograd
