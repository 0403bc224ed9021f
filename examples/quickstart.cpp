#include <isograd/isograd.h>
#include <torch/torch.h>

#include <iostream>

int main() {
  const isograd::Group world = isograd::init();  // isograd run, torchrun, srun, mpirun, or alone
  torch::manual_seed(world.rank());              // each rank draws its own data

  torch::nn::Sequential model(torch::nn::Linear(4, 64), torch::nn::Tanh(),
                              torch::nn::Linear(64, 1));
  const isograd::DataParallel parallel(model, world);  // all ranks start from rank 0's weights
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);

  for (int step = 0; step <= 500; ++step) {
    const torch::Tensor x = torch::randn({64, 4});
    const torch::Tensor loss = torch::mse_loss(model->forward(x), x.sin().sum(1, true));
    optimizer.zero_grad();
    loss.backward();  // the gradients are averaged when this returns
    optimizer.step();
    if (world.rank() == 0 && step % 100 == 0) {
      std::cout << "step " << step << " of " << world.size() << "-rank training: loss "
                << loss.item<float>() << '\n';
    }
  }
}
