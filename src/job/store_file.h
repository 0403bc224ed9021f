#pragma once

// Inspects the file behind LibTorch's `FileStore`. It is a log of records, and a record is a key
// and a value, each after its length.

#include <string>

namespace isograd {

/// Whether `path` is missing, empty or a file store. Cuts off a record that a killed writer left
/// unfinished, on which LibTorch's reader would spin for ever.
bool prepare_store_file(const std::string& path);

/// Removes the file unless a store is open on it, such as that of a process group. A store whose
/// process was killed still counts as open.
void remove_store_file_if_unused(const std::string& path);

}  // namespace isograd
