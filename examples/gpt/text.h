#pragma once

#include <filesystem>
#include <string>

namespace gpt {

/// The bytes of a file, whatever its encoding. Throws unless it is a readable, regular file with
/// something in it.
std::string read_text(const std::filesystem::path& file);

/// The docs and C++ sources of the repository that this program was built from, ordered by path.
std::string repository_text();

}  // namespace gpt
