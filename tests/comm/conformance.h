#pragma once

#include "base/text.h"
#include "comm/transports.h"

namespace isograd::testing {

class Conformance : public ::testing::TestWithParam<Carrier> {
 protected:
  static void on_ranks(std::initializer_list<int> sizes,
                       const std::function<void(const Group&)>& body) {
    for (const int size : sizes) {
      SCOPED_TRACE(text(size, " ranks"));
      run_ranks(GetParam().ranks(size), [&](const Group& world) {
        EXPECT_EQ(world.transport(), GetParam().transport_of(size));
        body(world);
      });
    }
  }
};

}  // namespace isograd::testing
