#pragma once

#include <string>
#include <string_view>

namespace gpt {

/// What a terminal can safely show of `bytes`: drops whatever is not valid UTF-8, and all control
/// characters but newline and tab.
std::string printable(std::string_view bytes);

}  // namespace gpt
