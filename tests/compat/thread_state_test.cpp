#include "compat/thread_state.h"

#include <c10/core/GradMode.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <gtest/gtest.h>

#include <memory>

namespace isograd::testing {
namespace {

TEST(BlankThreadState, HidesTheCallersModesAndObjectsWhileItLives) {
  const auto object = std::make_shared<c10::DebugInfoBase>();
  const c10::DebugInfoGuard installed(c10::DebugInfoKind::TEST_INFO, object);
  const c10::NoGradGuard no_grad;
  {
    const BlankThreadState blank;
    EXPECT_TRUE(c10::GradMode::is_enabled());
    EXPECT_EQ(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO), nullptr);
  }
  EXPECT_FALSE(c10::GradMode::is_enabled());
  EXPECT_EQ(c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::TEST_INFO), object.get());
}

}  // namespace
}  // namespace isograd::testing
