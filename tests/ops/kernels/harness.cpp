#include "tests/ops/kernels/harness.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "ops/kernels/integers.h"

namespace stillrun::kernels::testing {
namespace {

/// Bytes that end at a page that faults, with all bits set, which is NaN as a float.
at::Tensor guarded_bytes(int64_t bytes) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  const int64_t usable = round_up(bytes, page);
  void* start = mmap(nullptr, usable + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  TORCH_CHECK(start != MAP_FAILED, "could not map ", bytes, " bytes");
  char* first = static_cast<char*>(start) + page;
  TORCH_CHECK(mprotect(first, usable, PROT_READ | PROT_WRITE) == 0, "could not unprotect ", bytes, " bytes");
  std::memset(first, 0xff, usable);
  return at::from_blob(
      first + usable - bytes, {bytes}, [=](void*) { munmap(start, usable + 2 * page); }, at::kByte);
}

}  // namespace

std::vector<Target> targets() {
#if defined(STILLRUN_EMULATE_AVX512)
  const Isa best = Isa::Avx512;
#else
  const Isa best = best_isa();
#endif
  std::vector<Target> all;
  for (const Isa isa : {Isa::Baseline, Isa::Avx2, Isa::Avx512}) {
    if (isa <= best) {
      all.push_back({isa, 1});
    }
  }
  for (const int threads : {3, 16}) {
    all.push_back({best, threads});
  }
  return all;
}

std::string describe(Target target) {
  return c10::str(name(target.isa), " on ", target.threads, " thread(s)");
}

Dims dims(at::IntArrayRef values) {
  return Dims(values.begin(), values.end());
}

at::Tensor guarded(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return tensor;
  }
  int64_t extent = 1;
  std::vector<int64_t> distinct = tensor.sizes().vec();
  for (int64_t d = 0; d < tensor.dim(); ++d) {
    extent += (tensor.size(d) - 1) * tensor.stride(d);
    distinct[d] = tensor.stride(d) == 0 ? 1 : tensor.size(d);
  }
  const at::Tensor memory = guarded_bytes(extent * tensor.element_size()).view(tensor.scalar_type());
  memory.as_strided(distinct, tensor.strides()).copy_(tensor.as_strided(distinct, tensor.strides()));
  return memory.as_strided(tensor.sizes(), tensor.strides());
}

Call::Call(KernelPtr kernel, std::vector<at::Tensor> inputs, std::vector<at::Tensor> outputs, Recipe recipe)
    : kernel_(std::move(kernel)) {
  const auto keep = [&](const at::Tensor& tensor) {
    owners_.push_back(tensor);
    return tensor.defined() ? tensor.data_ptr() : nullptr;
  };
  for (const at::Tensor& input : inputs) {
    inputs_.push_back(keep(input));
  }
  for (const at::Tensor& output : outputs) {
    outputs_.push_back(keep(output));
  }
  if (const std::optional<Packing> packing = kernel_->packing()) {
    const auto* constant = static_cast<const float*>(inputs_[packing->input]);
    const auto allocate = [&](size_t bytes) {
      return static_cast<float*>(keep(guarded_bytes(round_up(static_cast<int64_t>(bytes), 64))));
    };
    if (packing->panels) {
      float* panels = allocate(PanelParts(*packing->panels, packing->encoding).floats * sizeof(float));
      recipe.encoding = packing->encoding;
      pack(*packing->panels, recipe, Format::Float32, std::exchange(constant, panels), panels);
      inputs_[packing->input] = panels;
    }
    if (packing->derived_bytes > 0) {
      float* derived = allocate(packing->derived_bytes);
      kernel_->derive(constant, derived);
      (packing->panels ? inputs_.emplace_back() : inputs_[packing->input]) = derived;
    }
  }
  if (const auto bytes = static_cast<int64_t>(kernel_->scratch_bytes())) {
    scratch_ = static_cast<std::byte*>(keep(guarded_bytes(round_up(bytes, 64))));
  }
}

::testing::AssertionResult close(const at::Tensor& actual, const at::Tensor& expected, double tolerance) {
  if (actual.sizes() != expected.sizes()) {
    return ::testing::AssertionFailure() << "sizes " << actual.sizes() << " are not " << expected.sizes();
  }
  const at::Tensor got = actual.to(at::kDouble).flatten(), wanted = expected.to(at::kDouble).flatten();
  const double bound = tolerance * wanted.nan_to_num(0, 0, 0).abs().max().item<double>();
  const at::Tensor wrong = at::isclose(got, wanted, 0, bound, /*equal_nan=*/true).logical_not().nonzero();
  if (wrong.numel() == 0) {
    return ::testing::AssertionSuccess();
  }
  const auto first = wrong[0].item<int64_t>();
  return ::testing::AssertionFailure() << wrong.numel() << " of " << got.numel() << " differ, first element " << first
                                       << ": " << got[first].item<double>() << " is not "
                                       << wanted[first].item<double>();
}

}  // namespace stillrun::kernels::testing
