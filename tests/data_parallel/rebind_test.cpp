#include <torch/csrc/autograd/autograd.h>

#include <csignal>

#include "comm/communicator.h"
#include "data_parallel/modules.h"
#include "data_parallel/twins.h"
#include "gradients/reducer.h"

namespace isograd::testing {
namespace {

TEST(Rebind, AStepThatLostARankIsRetriedOnANewJob) {
  const ScratchFolder folder;
  run_ranks({.size = 3, .killed = {1}}, [&](const Group& world) {
    const std::vector<std::string> names{"a", "b", "c"};
    const auto model = std::make_shared<Net>(names);
    const auto reducer = Reducer::create(model_of(model), [&] { return Internals::comm(world); },
                                         {{.bucket_bytes = 64, .overlap = true}});
    reducer->connect();
    for (int step = 0; step < 3; ++step) {
      model->zero_grad();
      model->loss(names, batch(world.rank(), step)).backward();
    }
    if (world.rank() == 1) {
      // The others send this only once they have left the last step.
      world.recv(at::empty({}), 0);
      world.recv(at::empty({}), 2);
      std::raise(SIGKILL);
    }
    world.send(at::zeros({}), 1);
    EXPECT_THROW(model->loss(names, batch(world.rank(), 3)).backward(), PeerError);

    const Group survivors = init({.address = "file://" + (folder.path() / "meeting").string(),
                                  .rank = world.rank() / 2,
                                  .world_size = 2});
    reducer->rebind([&] { return Internals::comm(survivors); });
    for (int step = 3; step < 6; ++step) {
      const at::Tensor mean =
          (model->loss(names, batch(0, step)) + model->loss(names, batch(1, step))) / 2;
      const std::vector<at::Tensor> expected = torch::autograd::grad({mean}, model->parameters());
      model->loss(names, batch(survivors.rank(), step)).backward();
      for (std::size_t index = 0; index < expected.size(); ++index) {
        EXPECT_TRUE(model->parameters()[index].grad().allclose(expected[index], 1e-5, 1e-6));
      }
      model->zero_grad();
    }
  });
}

}  // namespace
}  // namespace isograd::testing
