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

/// Appends the tensor's description to `bytes`, and CPU tensors that hold its elements to `blobs`.
/// A CPU tensor with no gaps between its elements is not copied. One on a device is copied on the
/// current stream.
void put_tensor(std::string& bytes, std::vector<at::Tensor>& blobs, const at::Tensor& tensor,
                const DeviceMap& devices);

/// Reads a description, and returns a new leaf on the memory of the next blobs, which it removes
/// from `blobs`. A tensor that is meant for a device has been copied there on return.
at::Tensor take_tensor(ByteReader& reader, std::span<Blob>& blobs, const DeviceMap& devices);

}  // namespace isograd::rpc
