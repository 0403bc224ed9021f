#include "progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>
#include <string>

namespace gpt {
namespace {

constexpr std::chrono::milliseconds kRedrawInterval{100};
constexpr int kWidestBar = 30;
/// Room for the brackets, and for the label that a launcher puts before each line.
constexpr int kMargin = 12;

bool output_is_terminal() {
  // Open MPI gives every rank a pseudo-terminal, wherever its own output goes.
  return ::isatty(STDOUT_FILENO) == 1 && std::getenv("OMPI_COMM_WORLD_RANK") == nullptr;
}

int terminal_columns() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string bar(double fraction, int width) {
  std::string cells(static_cast<std::size_t>(width), '-');
  std::fill_n(cells.begin(), static_cast<int>(fraction * width), '#');
  return '[' + cells + "] ";
}

}  // namespace

Progress::Progress(int done, int steps, std::int64_t tokens_per_step)
    : steps_(steps),
      tokens_per_step_(tokens_per_step),
      terminal_(output_is_terminal()),
      first_step_(done) {}

Progress::~Progress() {
  if (terminal_) {
    std::cout << '\n' << std::flush;
  }
}

void Progress::advance(double loss) {
  ++step_;
  loss_sum_ += loss;
  if (due()) {
    show();
    shown_at_ = Clock::now();
    shown_step_ = step_;
    loss_sum_ = 0;
  }
}

bool Progress::due() const {
  if (step_ == 1 || step_ == steps_) {
    return true;
  }
  return terminal_ ? Clock::now() - shown_at_ >= kRedrawInterval
                   : step_ % std::max(1, steps_ / 10) == 0;
}

void Progress::show() const {
  const std::chrono::duration<double> elapsed = Clock::now() - start_;
  const std::string total = std::to_string(steps_);
  std::ostringstream stream;
  // Fixed widths let each redraw cover the one before.
  stream << std::fixed << "step " << std::setw(static_cast<int>(total.size())) << step_ << '/'
         << total << "  loss " << std::setw(6) << std::setprecision(3)
         << loss_sum_ / (step_ - shown_step_) << std::setw(9) << std::setprecision(0)
         << static_cast<double>((step_ - first_step_) * tokens_per_step_) / elapsed.count()
         << " tokens/s";
  const std::string status = stream.str();

  if (terminal_) {
    const int room = terminal_columns() - static_cast<int>(status.size()) - kMargin;
    std::cout << '\r' << bar(static_cast<double>(step_) / steps_, std::clamp(room, 0, kWidestBar))
              << status;
  } else {
    std::cout << status << '\n';
  }
  std::cout.flush();
}

}  // namespace gpt
