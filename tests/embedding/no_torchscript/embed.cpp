// Prints the last hidden state of an encoder, given its file and some token ids.

#include <ATen/ops/tensor.h>
#include <stillrun/model.h>

#include <iostream>

int main(int argc, char** argv) try {
  std::vector<int64_t> ids;
  std::transform(argv + 2, argv + argc, std::back_inserter(ids), [](const char* id) { return std::stoll(id); });
  const c10::IValue result = stillrun::Model::load(argv[1]).run({at::tensor(ids).unsqueeze(0)});
  const at::Tensor states = result.toTupleRef().elements()[0].toTensor().contiguous();
  std::cout << c10::Join(" ", c10::ArrayRef(states.const_data_ptr<float>(), states.numel())) << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
