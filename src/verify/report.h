#pragma once

#include <isograd/verify.h>

#include <cstddef>
#include <map>
#include <utility>

#include "comm/communicator.h"
#include "gradients/model.h"
#include "verify/diagnosis.h"

namespace isograd::verification {

/// A difference as one rank sees it.
struct Finding {
  double error = 0;
  Diagnosis diagnosis;
};

/// By the parameter's index in the `ParameterSnapshot`. The norm has the index 0.
using Findings = std::map<std::pair<Difference::Of, std::size_t>, Finding>;

/// Collective. Merges the ranks' findings.
std::vector<Difference> merge(const Findings& findings, const ParameterSnapshot& snapshot,
                              Communicator& comm);

/// The text for `result.summary`, from the other fields of `result`.
std::string summary_of(const Verification& result, int replicas);

}  // namespace isograd::verification
