#include "cli/program.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/text.h"

namespace isograd::cli {
namespace {

bool is_file(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

bool is_executable(const std::string& path) {
  return is_file(path) && ::access(path.c_str(), X_OK) == 0;
}

bool names_its_interpreter(const std::string& path) {
  std::ifstream file(path);
  return file.get() == '#' && file.get() == '!';
}

std::string search_path(const std::string& name) {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string candidate = std::filesystem::path(folder) / name;
    if (is_executable(candidate)) {
      return candidate;
    }
  }
  const std::string hint = is_file(name) ? text(" For the file here, write ./", name, ".") : "";
  throw ProgramError(ProgramError::kNotFound, text("There is no '", name, "' on PATH.", hint));
}

}  // namespace

Program find_program(std::vector<std::string> command) {
  const std::string name = command.front();
  if (name.ends_with(".py") && is_file(name)) {
    if (is_executable(name) && names_its_interpreter(name)) {
      return {name, std::move(command)};
    }
    // Python finds its virtual environment through its first argument.
    const std::string python = search_path("python3");
    command.insert(command.begin(), python);
    return {python, std::move(command)};
  }
  if (name.find('/') == std::string::npos) {
    return {search_path(name), std::move(command)};
  }
  if (::access(name.c_str(), F_OK) != 0) {
    throw ProgramError(ProgramError::kNotFound, text("'", name, "' does not exist."));
  }
  if (!is_executable(name)) {
    throw ProgramError(ProgramError::kNotExecutable,
                       text("'", name, "' is not an executable file."));
  }
  return {name, std::move(command)};
}

}  // namespace isograd::cli
