// Runs the model in each FILE on the tensor in FILE.in, and writes its result to FILE.out and its plan to FILE.steps.

#include <stillrun/model.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int argc, char** argv) try {
  for (const std::string& path : std::vector<std::string>(argv + 1, argv + argc)) {
    std::ifstream input(path + ".in", std::ios::binary);
    const c10::IValue x = torch::jit::pickle_load({std::istreambuf_iterator<char>(input), {}});
    const auto model = stillrun::Model::load(path, std::nullopt, {.verify = true});
    const std::vector<char> result = torch::jit::pickle_save(model.run({x}));
    std::ofstream(path + ".out", std::ios::binary).write(result.data(), std::ssize(result));
    std::ofstream(path + ".steps") << model.explain({x});
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
