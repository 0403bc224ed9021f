#pragma once

#include <string_view>

namespace isograd::cli {

/// Joins the launcher's job as one of its ranks, and checks it. Rank 0 prints the findings. Returns
/// the exit status, which is the same on all ranks, and throws if the job fails.
int doctor(std::string_view version);

}  // namespace isograd::cli
