// Usage: consumer EXPECTED_RANKS

#include <ATen/ops/ones.h>
#include <isograd/isograd.h>

#include <iostream>
#include <string>

int main(int argc, char** argv) {
  const isograd::Group world = isograd::init();
  const at::Tensor count = at::ones({1}, at::kInt);
  world.all_reduce(count);
  std::cout << "counted " << count.item<int>() << " ranks\n";
  return argc == 2 && count.item<int>() == std::stoi(argv[1]) ? 0 : 1;
}
