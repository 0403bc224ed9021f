// A device's tensors travel through the host, behind the work that makes them.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include "device/rig.h"
#include "rpc/workers.h"

namespace isograd::testing {
namespace {

TEST_P(OnEveryRoute, RemoteCallsAndTheirGradientsKeepStreamOrder) {
  run([](const Rank& rank) {
    const int next = (rank.world.rank() + 1) % rank.world.size();
    const at::Tensor values = at::arange(5.0);
    const at::Tensor weight = (values + 2).to(rank.device).requires_grad_();
    rpc::register_function("weigh", [&](const at::Tensor& x) {
      EXPECT_EQ(x.device(), rank.device);
      return x * weight;
    });
    // A rank's device may have another index than its neighbour's.
    rpc::register_function("device", [&] { return rank.device.str(); });
    rpc::init_rpc(name_of(rank.world.rank()), rank.world);
    const c10::Device there(rpc::rpc_sync<std::string>(next, "device"));
    rpc::shutdown();
    rpc::init_rpc(name_of(rank.world.rank()), rank.world,
                  {.device_maps = {{name_of(next), {{rank.device, there}}}}});
    {
      const dist_autograd::Context context;
      const c10::StreamGuard guard(rank.new_stream());
      const at::Tensor x = values.to(rank.device).requires_grad_();
      rig::hold(guard.current_stream());
      const auto y = rpc::rpc_sync<at::Tensor>(next, "weigh", x * x);
      EXPECT_EQ(y.device(), rank.device);
      EXPECT_TRUE(y.cpu().equal(values * values * (values + 2)));
      rig::hold(guard.current_stream());
      dist_autograd::backward(context.id(), {(y * 3).sum()});
      const at::Tensor gradient = dist_autograd::get_gradients(context.id()).at(x);
      EXPECT_EQ(gradient.device(), rank.device);
      EXPECT_TRUE(gradient.cpu().equal(6 * values * (values + 2)));
    }
    rpc::shutdown();
  });
}

}  // namespace
}  // namespace isograd::testing
