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

/// By the parameter's place in the census.
using Findings = std::map<std::pair<Difference::Of, std::size_t>, Finding>;

/// Collective. Merges the ranks' findings.
std::vector<Difference> merge(const Findings& findings, const ParameterSnapshot& snapshot,
                              Communicator& comm);

/// Of a verification that is complete apart from this.
std::string summary_of(const Verification& result, int replicas);

}  // namespace isograd::verification
