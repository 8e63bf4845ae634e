#include "runtime/support/pages.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <span>

namespace stillrun {
namespace {

constexpr size_t kLeastBytes = size_t{128} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kLeastMapping = 8 * kHugePage;

size_t round_up(size_t bytes, size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// The part of a mapping that has not been handed out yet.
class Reserve {
 public:
  Reserve() = default;
  Reserve(const Reserve&) = delete;
  Reserve& operator=(const Reserve&) = delete;
  ~Reserve() { munmap(rest_.data(), rest_.size()); }

  void* take(size_t bytes) {
    if (bytes > rest_.size()) {
      refill(std::max(round_up(bytes, kHugePage), kLeastMapping));
    }
    return std::exchange(rest_, rest_.subspan(bytes)).data();
  }

 private:
  void refill(size_t bytes) {
    void* mapping = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, mapping != MAP_FAILED, "stillrun: not enough memory for ", bytes, " more bytes");
    const size_t skipped = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
    munmap(mapping, skipped);
    munmap(rest_.data(), rest_.size());
    rest_ = std::span(static_cast<std::byte*>(mapping), bytes + kHugePage).subspan(skipped);
    madvise(rest_.data(), rest_.size(), MADV_HUGEPAGE);  // Only a hint.
  }

  std::span<std::byte> rest_;
};

}  // namespace

c10::DataPtr allocate_pages(size_t bytes) {
  if (bytes < kLeastBytes) {
    return c10::GetCPUAllocator()->allocate(bytes);
  }
  thread_local Reserve reserve;
  bytes = round_up(bytes, getpagesize());
  return c10::InefficientStdFunctionContext::makeDataPtr(
      reserve.take(bytes), [bytes](void* data) { munmap(data, bytes); }, c10::kCPU);
}

}  // namespace stillrun
