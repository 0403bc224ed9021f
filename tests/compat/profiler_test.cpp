#include "compat/profiler.h"

#include <gtest/gtest.h>

#include <memory>

namespace isograd::testing {
namespace {

namespace profiler = torch::profiler::impl;

/// The state that a profiler of some type installs on the thread that starts it.
struct InstalledProfiler final : profiler::ProfilerStateBase {
  explicit InstalledProfiler(profiler::ActiveProfilerType type)
      : ProfilerStateBase(profiler::ProfilerConfig(profiler::ProfilerState::CPU)), type(type) {}

  profiler::ActiveProfilerType profilerType() override { return type; }
  void reportMemoryUsage(void*, std::int64_t, std::size_t, std::size_t, c10::Device) override {}

  profiler::ActiveProfilerType type;
};

TEST(Profiler, SaysWhetherItKeepsAStack) {
  using Type = profiler::ActiveProfilerType;
  EXPECT_FALSE(profiler_keeps_a_stack());
  for (const Type type : {Type::NVTX, Type::ITT, Type::KINETO}) {
    profiler::ProfilerStateBase::push(std::make_shared<InstalledProfiler>(type));
    EXPECT_EQ(profiler_keeps_a_stack(), type != Type::KINETO);
    profiler::ProfilerStateBase::pop();
  }
}

TEST(Profiler, HearsThatARangeIsAsynchronous) {
  static int asynchronous_ranges = 0;
  const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& range) -> std::unique_ptr<at::ObserverContext> {
        asynchronous_ranges += range.isAsync() ? 1 : 0;
        return nullptr;
      }));
  for (const bool marked : {false, true}) {
    at::RecordFunction range(at::RecordScope::USER_SCOPE);
    if (marked) {
      mark_asynchronous(range);
    }
    range.before("range");
  }
  at::removeCallback(handle);
  EXPECT_EQ(asynchronous_ranges, 1);
}

}  // namespace
}  // namespace isograd::testing
