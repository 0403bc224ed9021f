#include "data_parallel/modules.h"

#include <isograd/error.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/nn/module.h>

#include <map>

#include "compat/module.h"

namespace isograd {
namespace {

class FrontendModel final : public Model {
 public:
  explicit FrontendModel(std::shared_ptr<const torch::nn::Module> root) : root_(std::move(root)) {}

  [[nodiscard]] ModelLists<at::Tensor> tensors() const override {
    ModelLists<at::Tensor> lists;
    collect(*root_, lists);
    return lists;
  }

  [[nodiscard]] ModelLists<std::string> names() const override {
    return {root_->named_parameters().keys(), root_->named_buffers().keys()};
  }

 private:
  // NOLINTNEXTLINE(misc-no-recursion)
  static void collect(const torch::nn::Module& module, ModelLists<at::Tensor>& lists) {
    for (const auto& parameter : own_parameters(module)) {
      if (parameter.value().defined()) {
        lists.parameters.push_back(parameter.value());
      }
    }
    for (const auto& buffer : module.named_buffers(/*recurse=*/false)) {
      lists.buffers.push_back(buffer.value());
    }
    for (const auto& child : module.children()) {
      collect(*child, lists);
    }
  }

  std::shared_ptr<const torch::nn::Module> root_;
};

class ScriptModel final : public Model {
 public:
  explicit ScriptModel(const torch::jit::Module& root) : root_(root) {}

  [[nodiscard]] ModelLists<at::Tensor> tensors() const override {
    ModelLists<at::Tensor> lists;
    for (const at::Tensor& parameter : root_.parameters()) {
      if (parameter.defined()) {
        lists.parameters.push_back(parameter);
      }
    }
    for (const at::Tensor& buffer : root_.buffers()) {
      if (buffer.defined()) {
        lists.buffers.push_back(buffer);
      }
    }
    return lists;
  }

  [[nodiscard]] ModelLists<std::string> names() const override {
    return {names_in(root_.named_parameters()), names_in(root_.named_buffers())};
  }

 private:
  template <typename List>
  static std::vector<std::string> names_in(const List& list) {
    std::vector<std::string> names;
    for (const auto& entry : list) {
      if (entry.value.defined()) {
        names.push_back(entry.name);
      }
    }
    return names;
  }

  torch::jit::Module root_;
};

}  // namespace

std::unique_ptr<Model> model_of(std::shared_ptr<const torch::nn::Module> module) {
  if (!module) {
    throw UsageError("DataParallel got a null module.");
  }
  return std::make_unique<FrontendModel>(std::move(module));
}

std::unique_ptr<Model> model_of(const torch::jit::Module& module) {
  return std::make_unique<ScriptModel>(module);
}

std::vector<UnitSpec> locate(const torch::nn::Module* root,
                             const std::vector<std::shared_ptr<torch::nn::Module>>& modules) {
  std::multimap<const torch::nn::Module*, std::string> places;
  if (root != nullptr && !modules.empty()) {
    places.emplace(root, "");
    for (const auto& item : root->named_modules("", /*include_self=*/false)) {
      places.emplace(item.value().get(), item.key());
    }
  }
  std::vector<UnitSpec> listed;
  for (const auto& module : modules) {
    listed.push_back({module.get()});
    for (auto [place, end] = places.equal_range(module.get()); place != end; ++place) {
      listed.back().paths.push_back(place->second);
    }
  }
  return listed;
}

}  // namespace isograd
