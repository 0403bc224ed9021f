#pragma once

// A tensor travels as a description in a frame's head, and its bytes as blobs.

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "rpc/bytes.h"
#include "rpc/frame.h"

namespace isograd::rpc {

using DeviceMap = std::unordered_map<at::Device, at::Device>;

/// Appends the description, and to `blobs` tensors on the host that hold the bytes: the tensor
/// itself if its elements have no gaps between them. Copies from a device on the current stream.
void put_tensor(std::string& bytes, std::vector<at::Tensor>& blobs, const at::Tensor& tensor,
                const DeviceMap& devices);

/// A new leaf, on the memory of the first of `blobs`, which it removes. One for a device has
/// arrived there on return.
at::Tensor take_tensor(ByteReader& reader, std::span<Blob>& blobs, const DeviceMap& devices);

}  // namespace isograd::rpc
