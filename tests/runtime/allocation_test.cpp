#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "tests/runtime/modules.h"

namespace {

thread_local size_t objects = 0;

}  // namespace

// A sanitizer brings its own `new`, which then counts nothing, and the test below skips itself.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++objects;
  void* memory = std::malloc(std::max<size_t>(bytes, 1));
  return memory ? memory : throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept {
  std::free(memory);
}
#endif

namespace stillrun::testing {
namespace {

/// Stands in for the CPU allocator while it lives.
class CountingAllocator final : public c10::Allocator {
 public:
  CountingAllocator() { c10::SetCPUAllocator(this); }
  ~CountingAllocator() override { c10::SetCPUAllocator(real_); }

  c10::DataPtr allocate(size_t bytes) override {
    sizes.push_back(bytes);
    return real_->allocate(bytes);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  c10::SmallVector<size_t, 64> sizes;

 private:
  c10::Allocator* real_ = c10::GetCPUAllocator();
};

TEST(Allocation, ASteadyCallOfAnMlpAllocatesOnlyItsOutput) {
  const Model model = mlp().compile();
  const at::Tensor x = noise({3, 19});
  const at::Tensor first = model.run({x}).toTensor();
  Model::Arguments arguments{x};

  size_t before = objects;
  const at::Tensor bare = first.new_empty({3, 5});
  const size_t per_tensor = objects - before;
  if (per_tensor == 0) {
    GTEST_SKIP() << "a sanitizer has replaced operator new";
  }

  const CountingAllocator allocator;
  before = objects;
  const c10::IValue output = model.run(std::move(arguments));
  EXPECT_EQ(objects - before, per_tensor);
  EXPECT_EQ(allocator.sizes, (c10::SmallVector<size_t, 64>{bare.nbytes()}));
  EXPECT_TRUE(output.toTensor().equal(first));
}

}  // namespace
}  // namespace stillrun::testing
