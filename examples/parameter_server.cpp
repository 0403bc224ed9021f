// Trains a sparse embedding table on a parameter server, with dense layers that the trainers keep
// in step, and checks the result against one process. Rank 0 is the server:
//
//   isograd run -n 3 parameter_server

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <iostream>

namespace {

namespace rpc = isograd::rpc;

constexpr int kSteps = 20;
constexpr int kWords = 1000;
constexpr double kRate = 0.2;

struct Model {
  Model() {
    torch::manual_seed(0);
    table = torch::nn::Embedding(torch::nn::EmbeddingOptions(kWords, 16).sparse(true));
    dense = torch::nn::Sequential(torch::nn::Linear(16, 32), torch::nn::Tanh(),
                                  torch::nn::Linear(32, 1));
  }

  /// Of guessing each word's parity from its embedding.
  torch::Tensor loss(const torch::Tensor& embeddings, const torch::Tensor& words) {
    return torch::mse_loss(dense->forward(embeddings).squeeze(1), (words % 2).to(torch::kFloat));
  }

  torch::nn::Embedding table{nullptr};
  torch::nn::Sequential dense{nullptr};
};

torch::Tensor batch_of(int step, int trainer) {
  return (torch::arange(32) * (step + 3) + 17 * trainer) % kWords;
}

void train(Model& model, const isograd::Group& trainers, const rpc::RRef<torch::Tensor>& table) {
  const isograd::DataParallel parallel(model.dense, trainers);
  std::vector<rpc::RRef<torch::Tensor>> dense;
  for (const torch::Tensor& parameter : model.dense->parameters()) {
    dense.emplace_back(parameter);
  }
  const isograd::DistributedOptimizer dense_optimizer(dense, torch::optim::SGDOptions(kRate));
  // Each trainer applies its own gradient to the table, so each takes its share of the rate.
  const isograd::DistributedOptimizer table_optimizer(
      {table}, torch::optim::SGDOptions(kRate / trainers.size()));

  for (int step = 0; step < kSteps; ++step) {
    const isograd::dist_autograd::Context context;
    const torch::Tensor words = batch_of(step, trainers.rank());
    const auto embeddings = rpc::rpc_sync<torch::Tensor>("server", "look_up", words);
    isograd::dist_autograd::backward(context.id(), {model.loss(embeddings, words)});
    dense_optimizer.step(context.id());
    table_optimizer.step(context.id());
    // Nobody may look rows up before all have updated them.
    trainers.barrier();
  }
}

double difference_from_one_process(const std::vector<torch::Tensor>& trained, int trainers) {
  Model model;
  std::vector<torch::Tensor> parameters = model.dense->parameters();
  parameters.push_back(model.table->weight);
  torch::optim::SGD optimizer(parameters, kRate);
  for (int step = 0; step < kSteps; ++step) {
    optimizer.zero_grad();
    for (int trainer = 0; trainer < trainers; ++trainer) {
      const torch::Tensor words = batch_of(step, trainer);
      (model.loss(model.table(words), words) / trainers).backward();
    }
    optimizer.step();
  }
  using torch::nn::utils::parameters_to_vector;
  return (parameters_to_vector(trained) - parameters_to_vector(parameters))
      .abs()
      .max()
      .item<double>();
}

}  // namespace

int main() try {
  const isograd::Group world = isograd::init();
  if (world.size() < 2) {
    throw std::runtime_error("A server needs trainers. Run: isograd run -n 3 parameter_server");
  }
  const bool is_server = world.rank() == 0;
  const isograd::Group role = world.split(is_server ? 0 : 1, world.rank());

  // For brevity every rank builds all of it, though a trainer never uses its own table.
  Model model;
  rpc::register_function("look_up", [&](const torch::Tensor& words) { return model.table(words); });
  rpc::register_function("table", [&] { return rpc::RRef(model.table->weight); });
  rpc::init_rpc(is_server ? "server" : "trainer" + std::to_string(role.rank()), world);

  if (!is_server) {
    const auto table = rpc::rpc_sync<rpc::RRef<torch::Tensor>>("server", "table");
    train(model, role, table);
    std::vector<torch::Tensor> trained = model.dense->parameters();
    trained.push_back(table.to_here());
    std::cout << "largest difference from one process: "
              << difference_from_one_process(trained, role.size()) << '\n';
  }
  // The server serves in here until the trainers have come too.
  rpc::shutdown();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
