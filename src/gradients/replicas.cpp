#include "gradients/replicas.h"

#include <c10/util/hash.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "base/hash.h"
#include "base/text.h"
#include "comm/agreement.h"
#include "compat/storage.h"
#include "device/tensors.h"
#include "gradients/param_layout.h"

namespace isograd {
namespace {

std::string describe_place(const at::Tensor& tensor) {
  return tensor.is_cpu() ? "" : text(" on ", tensor.device().type());
}

/// Collective. Appends to `common` those of `own` whose descriptions all ranks have.
void append_common(const CallScope& scope, const std::map<std::string, at::Tensor>& own,
                   std::vector<at::Tensor>& common) {
  std::string joined;
  for (const auto& [line, tensor] : own) {
    joined += line + '\0';
  }
  std::istringstream of_first_rank(broadcast_text(scope, joined, 0));
  std::vector<std::string> lines;
  std::vector<std::uint8_t> has_line;
  for (std::string line; std::getline(of_first_rank, line, '\0');) {
    lines.push_back(line);
    has_line.push_back(own.contains(line) ? 1 : 0);
  }
  const auto by_rank = all_gather_values(scope, has_line);
  for (std::size_t i = 0; i < lines.size(); ++i) {
    if (std::ranges::all_of(by_rank, [&](const auto& has) { return has[i] == 1; })) {
      common.push_back(own.at(lines[i]));
    }
  }
}

}  // namespace

std::vector<std::string> describe_parameters(const ParameterSnapshot& snapshot) {
  std::vector<std::string> lines;
  for (const at::Tensor& parameter : snapshot.parameters()) {
    lines.push_back(text(
        "the parameter ", snapshot.name(lines.size()), " as ", name_of(parameter.scalar_type()),
        " ", parameter.sizes(), describe_place(parameter), describe_split(parameter),
        parameter.is_contiguous() ? "" : text(" with strides ", parameter.strides())));
  }
  return lines;
}

std::vector<std::string> describe_buffers(const Model& model) {
  const std::vector<std::string> names = model.names().buffers;
  std::vector<std::string> lines;
  for (const at::Tensor& buffer : model.tensors().buffers) {
    lines.push_back(text("the buffer ", names[lines.size()], " as ", name_of(buffer.scalar_type()),
                         " ", buffer.sizes(), describe_place(buffer)));
  }
  return lines;
}

std::vector<at::Tensor> common_buffers(Communicator& comm, const Model& model, const char* remedy) {
  const std::vector<at::Tensor> buffers = model.tensors().buffers;
  const std::vector<std::string> names = model.names().buffers;
  const std::vector<std::string> lines = describe_buffers(model);
  const std::set<std::string> non_persistent = model.non_persistent_buffers();
  std::vector<at::Tensor> common;
  std::vector<std::string> required;
  std::map<std::string, at::Tensor> optional;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (non_persistent.contains(names[i])) {
      optional.emplace(lines[i], buffers[i]);
    } else {
      required.push_back(lines[i]);
      common.push_back(buffers[i]);
    }
  }
  comm.run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, required, remedy);
    append_common(scope, optional, common);
  });
  return common;
}

std::vector<std::string> describe_values(const ParameterSnapshot& snapshot) {
  std::vector<std::string> lines;
  for (const at::Tensor& parameter : snapshot.parameters()) {
    lines.push_back(text("the parameter ", snapshot.name(lines.size()), " with the checksum ",
                         std::hex, is_sealed(parameter) ? 0 : checksum(parameter)));
  }
  return lines;
}

std::uint64_t checksum(const at::Tensor& tensor) {
  const at::Tensor dense = contiguous(tensor.cpu());
  return hash_of_bytes(dense.const_data_ptr(), dense.nbytes());
}

at::Tensor sum_of_bits(const at::Tensor& flat) {
  const std::size_t bytes = flat.itemsize();
  return flat.view(bytes >= 4 ? at::kInt : bytes == 2 ? at::kShort : at::kByte).sum();
}

std::uint32_t fingerprint(std::span<const at::Tensor> tensors) {
  std::size_t hash = tensors.size();
  for (const at::Tensor& tensor : tensors) {
    hash = c10::hash_combine(hash, static_cast<std::size_t>(tensor.scalar_type()));
    hash = c10::hash_combine(hash, static_cast<std::size_t>(tensor.device().type()));
    for (const std::int64_t size : tensor.sizes()) {
      hash = c10::hash_combine(hash, size);
    }
  }
  return XXH32(&hash, sizeof hash, 0);
}

}  // namespace isograd
