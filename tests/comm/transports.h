#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <string>

#include "support/ranks.h"

namespace isograd::testing {

/// A way to carry a world's tensors, as a test parameter.
struct Carrier {
  std::string name;
  /// What `Group::transport` must say.
  std::string transport;
  int chunk_bytes = 256 << 10;

  [[nodiscard]] Ranks ranks(int size) const {
    Ranks ranks{.size = size,
                .environment = {{"ISOGRAD_TRANSPORT", transport == "gloo" ? "gloo" : "auto"},
                                {"ISOGRAD_CHUNK_BYTES", std::to_string(chunk_bytes)}}};
    for (int rank = 0; transport == "shm+gloo" && rank < size; ++rank) {
      ranks.hosts.push_back(rank % 2);
    }
    return ranks;
  }
  [[nodiscard]] std::string transport_of(int size) const {
    return transport != "shm+gloo" || size > 2 ? transport : size == 2 ? "gloo" : "shm";
  }
};

inline void PrintTo(const Carrier& carrier, std::ostream* stream) {
  *stream << carrier.name;
}

inline const Carrier kShm{"Shm", "shm"};
/// Small inputs take the many-chunk path.
inline const Carrier kShmInTinyChunks{"ShmInTinyChunks", "shm", 192};
inline const Carrier kGloo{"Gloo", "gloo"};
/// The ranks alternate between two hosts.
inline const Carrier kTwoHosts{"TwoHosts", "shm+gloo"};

}  // namespace isograd::testing
