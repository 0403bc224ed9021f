#include "cli/labels.h"

#include <utility>

namespace isograd::cli {

std::string Labeller::add(std::string_view label, std::string_view text) {
  std::string result;
  if (!text.empty() && label != label_) {
    result = end_line();
    label_ = label;
  }
  for (const char c : text) {
    if (c == '\r') {
      position_ = position_ == LinePosition::OnEmptyLine ? position_ : LinePosition::BackAtStart;
    } else {
      if (position_ == LinePosition::OnEmptyLine ||
          (position_ == LinePosition::BackAtStart && c != '\n')) {
        result += label;
      }
      position_ = c == '\n' ? LinePosition::OnEmptyLine : LinePosition::AfterText;
    }
    result += c;
  }
  return result;
}

std::string_view Labeller::end_line() {
  return std::exchange(position_, LinePosition::OnEmptyLine) == LinePosition::OnEmptyLine ? ""
                                                                                          : "\n";
}

std::size_t finished_length(std::string_view text) {
  // A final '\r' may be the first half of "\r\n".
  if (text.ends_with('\r')) {
    text.remove_suffix(1);
  }
  const std::size_t last = text.find_last_of("\r\n");
  if (last == std::string_view::npos) {
    return 0;
  }
  return text[last] == '\n' ? last + 1 : last;
}

}  // namespace isograd::cli
