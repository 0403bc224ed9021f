#include "compat/accelerator.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <thread>

#include "compat/autograd.h"
#include "compat/autograd_threads.h"
#include "device/rig.h"

namespace isograd::testing {
namespace {

TEST_P(OnTheDevice, LibTorchGivesTheCurrentStreamAndAPooledOne) {
  run([](const Rank& rank) {
    const c10::Stream pooled = pooled_stream(rank.device);
    EXPECT_NE(stream_of(rank.device), pooled);
    const c10::StreamGuard guard(pooled);
    EXPECT_EQ(stream_of(rank.device), pooled);
  });
}

TEST_P(OnTheDevice, LibTorchKeepsMemoryThatAnotherStreamUses) {
  run([](const Rank& rank) {
    const c10::Stream other = rank.new_stream();
    at::Tensor source = at::ones({16}).to(rank.device);
    const at::Tensor copy = at::zeros({16}).to(rank.device);
    rank.synchronize();
    rig::hold(other);
    {
      const c10::StreamGuard guard(other);
      copy.copy_(source);
    }
    record_use(source.storage(), other);
    source.reset();
    rank.scribble(stream_of(rank.device));
    rank.synchronize();
    EXPECT_TRUE(copy.cpu().equal(at::ones({16})));
  });
}

TEST_P(OnTheDevice, LibTorchRunsBackwardOnAThreadThatCanBeRecognised) {
  run([](const Rank& rank) {
    const std::thread::id caller = std::this_thread::get_id();
    const at::Tensor ones = at::ones({4}).to(rank.device);
    const at::Tensor output = ones.detach().requires_grad_().tanh();
    bool recognised = false;
    before_node(output, [&] {
      recognised =
          std::this_thread::get_id() != caller && on_autograd_worker() && acting_thread() == caller;
    });
    note_training_thread();
    output.backward(ones);
    rank.synchronize();
    EXPECT_TRUE(recognised);
    EXPECT_FALSE(on_autograd_worker());
  });
}

}  // namespace
}  // namespace isograd::testing
