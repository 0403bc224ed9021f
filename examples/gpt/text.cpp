#include "text.h"

#include <cerrno>
#include <fstream>
#include <iterator>
#include <set>
#include <stdexcept>
#include <system_error>

namespace gpt {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void refuse(const fs::path& file, const std::string& reason) {
  throw std::runtime_error("Cannot train on \"" + file.string() + "\": " + reason + ".");
}

std::string contents(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    refuse(file, std::generic_category().message(errno));
  }
  return {std::istreambuf_iterator<char>(stream), {}};
}

bool is_doc_or_source(const fs::directory_entry& entry) {
  const fs::path extension = entry.path().extension();
  return entry.is_regular_file() &&
         (extension == ".md" || extension == ".h" || extension == ".cpp");
}

}  // namespace

std::string read_text(const fs::path& file) {
  std::error_code error;
  const fs::file_status status = fs::status(file, error);
  if (error) {
    refuse(file, error.message());
  }
  if (fs::is_directory(status)) {
    refuse(file, "it is a directory. Pass one file to --text");
  }
  if (!fs::is_regular_file(status)) {
    refuse(file, "every rank reads the text, so it must be a regular file, not a pipe or device");
  }
  std::string text = contents(file);
  if (text.empty()) {
    refuse(file, "it is empty");
  }
  return text;
}

std::string repository_text() {
  const fs::path root = GPT_REPOSITORY;
  std::set<fs::path> files;
  const auto collect = [&](const auto& entries) {
    for (const fs::directory_entry& entry : entries) {
      if (is_doc_or_source(entry)) {
        files.insert(entry.path());
      }
    }
  };
  std::error_code absent;
  collect(fs::directory_iterator(root, absent));
  // Naming the folders keeps build trees and virtual environments out.
  for (const char* folder : {"bench", "docs", "examples", "include", "src", "tests"}) {
    collect(fs::recursive_directory_iterator(root / folder, absent));
  }
  if (files.empty()) {
    refuse(root, "isograd's sources are no longer there. Pass --text FILE");
  }

  std::string text;
  for (const fs::path& file : files) {
    text += contents(file);
  }
  return text;
}

}  // namespace gpt
