#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace isograd::cli {

/// Merges the text of several writers into one stream in which every line starts with the label of
/// its only writer. A line that is redrawn after `\r` gets its label again.
class Labeller {
 public:
  /// What to print for `text`. If another label's line is unfinished, that line is ended first.
  [[nodiscard]] std::string add(std::string_view label, std::string_view text);
  /// What to print to end the current line, if it is unfinished.
  [[nodiscard]] std::string_view end_line();

 private:
  enum class LinePosition : std::uint8_t { OnEmptyLine, AfterText, BackAtStart };

  LinePosition position_ = LinePosition::OnEmptyLine;
  std::string label_;
};

/// How much of the start of `text` is final: whole lines, and earlier drawings of a line that `\r`
/// has since restarted.
[[nodiscard]] std::size_t finished_length(std::string_view text);

}  // namespace isograd::cli
