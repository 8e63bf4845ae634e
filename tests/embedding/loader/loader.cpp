// A LibTorch program that knows nothing of stillrun: loader ARCHIVE [LIBRARY]...
// It prints what the archive's `forward` makes of the numbers on its standard input, as one row.

#include <ATen/ops/from_blob.h>
#include <dlfcn.h>
#include <torch/csrc/jit/serialization/import.h>

#include <iostream>
#include <iterator>
#include <span>

int main(int argc, char** argv) try {
  for (const char* library : std::span(argv + 2, argv + argc)) {
    TORCH_CHECK(dlopen(library, RTLD_NOW), dlerror());
  }
  std::vector<float> row(std::istream_iterator<float>(std::cin), {});
  const at::Tensor x = at::from_blob(row.data(), {1, std::ssize(row)});
  const at::Tensor y = torch::jit::load(argv[1]).forward({x}).toTensor().contiguous();
  std::cout.precision(9);
  std::copy_n(y.const_data_ptr<float>(), y.numel(), std::ostream_iterator<float>(std::cout, "\n"));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
