#pragma once

// LibTorch's NCCL process group. Only libisograd_cuda.so includes this, since it needs CUDA's
// headers.

// torch 2.16 has only the second of its two implementations.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#define ISOGRAD_FIRST_NCCL
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
#endif

namespace isograd {

#ifdef ISOGRAD_FIRST_NCCL
/// Leaves errors to isograd's watchdog, which raises one that names the rank. By default LibTorch
/// would end the process.
class NcclGroup final : public c10d::ProcessGroupNCCL {
 public:
  NcclGroup(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
            c10::intrusive_ptr<Options> options)
      : ProcessGroupNCCL(store, rank, size, std::move(options)) {
    asyncErrorHandling_ = c10d::NoHandling;
  }
};
#else
/// Only an environment variable can keep this implementation from ending the process on an error.
using NcclGroup = c10d::nccl2::ProcessGroupNCCL;
#endif

}  // namespace isograd
