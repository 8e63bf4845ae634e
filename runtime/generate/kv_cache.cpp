#include "runtime/generate/kv_cache.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/safe_numerics.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "ops/kernels/integers.h"

namespace stillrun {
namespace {

using kernels::round_up;

// A capacity is a power of two and a little, so that plans are few, and it is no size of a model.
constexpr int64_t kLeastCapacity = 256, kSurplus = 16;

int64_t capacity_for(int64_t positions) {
  const auto wanted = static_cast<uint64_t>(std::max(positions - kSurplus + 1, kLeastCapacity));
  return static_cast<int64_t>(std::bit_ceil(wanted)) + kSurplus;
}

int64_t bytes_of(std::vector<int64_t> sizes, c10::ScalarType dtype) {
  sizes.push_back(static_cast<int64_t>(c10::elementSize(dtype)));
  uint64_t bytes = 0;
  TORCH_CHECK_VALUE(!c10::safe_multiplies_u64(c10::IntArrayRef(sizes), &bytes) && bytes < uint64_t{1} << 48,
                    "stillrun: the cache is too large. Lower cache_bytes or max_batch");
  return static_cast<int64_t>(bytes);
}

/// Zeros, of which a page takes memory once it is written.
at::Tensor reserve(const std::vector<int64_t>& sizes, c10::ScalarType dtype) {
  const int64_t bytes = bytes_of(sizes, dtype);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  TORCH_CHECK_WITH(OutOfMemoryError, data != MAP_FAILED, "stillrun: cannot reserve ", bytes >> 20,
                   " MiB of address space for the cache. Lower cache_bytes or max_batch");
  madvise(data, bytes, MADV_NOHUGEPAGE);
  madvise(data, bytes, MADV_DONTDUMP);
  return at::from_blob(
      data, sizes, [bytes](void* start) { munmap(start, bytes); }, dtype);
}

at::Tensor integers(c10::IntArrayRef sizes, c10::function_ref<int64_t(int64_t)> element) {
  at::Tensor tensor = at::detail::empty_cpu(sizes, c10::kLong);
  auto* const data = tensor.mutable_data_ptr<int64_t>();
  for (int64_t i = 0; i < tensor.numel(); ++i) {
    data[i] = element(i);
  }
  return tensor;
}

}  // namespace

KvCache::KvCache(const DecoderSpec& spec, int64_t slots, int64_t tokens)
    : forms_(spec.keys), has_states_(!spec.states.empty()), tokens_(tokens) {
  const int64_t page = getpagesize();
  room_ = capacity_for(tokens + (has_states_ && !spec.chunks.empty() ? spec.chunks[0] : 1));
  for (const DecoderSpec::Keys& form : forms_) {
    room_ = round_up(room_, page / std::gcd(page, bytes_of({form.depth}, form.dtype)));
  }
  for (const DecoderSpec::Keys& form : forms_) {
    pools_.push_back(reserve({form.parts, form.heads, origin(slots), form.depth}, form.dtype));
  }
  for (DecoderSpec::State state : spec.states) {
    state.shape.insert(state.shape.begin(), slots);
    states_.push_back(reserve(state.shape, state.dtype));
  }
}

int64_t KvCache::slot_bytes(const DecoderSpec& spec) {
  int64_t bytes = 0;
  for (const DecoderSpec::Keys& form : spec.keys) {
    bytes += bytes_of({form.parts, form.heads, getpagesize()}, c10::kByte);  // The last page of each head.
  }
  for (const DecoderSpec::State& state : spec.states) {
    bytes += bytes_of(state.shape, state.dtype);
  }
  return bytes;
}

int64_t KvCache::token_bytes(const DecoderSpec& spec) {
  int64_t bytes = 0;
  for (const DecoderSpec::Keys& form : spec.keys) {
    bytes += bytes_of({form.parts, form.heads, form.depth}, form.dtype);
  }
  return bytes;
}

void KvCache::apply(const SlotEdit& edit) {
  for (const at::Tensor& state : states_) {
    edit.source ? state[edit.slot].copy_(state[*edit.source]) : state[edit.slot].zero_();
  }
  for (const at::Tensor& pool : pools_) {
    const int64_t row = pool.size(3) * pool.element_size(), kept = edit.count * row;
    for (int64_t head = 0; head < pool.size(0) * pool.size(1); ++head) {
      const auto start = [&](int64_t slot) {
        return static_cast<std::byte*>(pool.mutable_data_ptr()) + (head * pool.size(2) + origin(slot)) * row;
      };
      if (edit.source) {
        std::copy_n(start(*edit.source), kept, start(edit.slot));
      } else {
        const int64_t pages = round_up(kept, getpagesize());
        std::fill(start(edit.slot) + kept, start(edit.slot) + pages, std::byte{});
        madvise(start(edit.slot) + pages, room_ * row - pages, MADV_DONTNEED);
      }
    }
  }
}

std::vector<at::Tensor> KvCache::arguments(const Feed& feed) const {
  const int64_t batch = std::ssize(feed.rows), count = std::ssize(feed.tokens) / batch;
  const int64_t length = std::ranges::max(feed.rows, {}, &Feed::Row::past).past;
  // A recurrent layer takes the end of the mask for that of the new tokens, so there is a copy of it.
  const int64_t copied = has_states_ ? count : 0, capacity = capacity_for(length + count + copied);
  TORCH_INTERNAL_ASSERT(length + count <= tokens_ && capacity <= room_);

  const at::Tensor mask = at::detail::empty_cpu({batch, capacity}, c10::kLong);
  for (int64_t row = 0; row < batch; ++row) {
    int64_t* const flags = mask.mutable_data_ptr<int64_t>() + row * capacity;
    std::fill_n(flags, capacity - copied, 0);
    std::fill(flags + length - feed.rows[row].past, flags + length + count, 1);
    std::fill_n(flags + capacity - copied, copied, 1);
  }
  const auto position = [&](int64_t i) {
    return feed.last_position && i == count - 1 ? *feed.last_position : feed.rows[i / count].past + i % count;
  };
  std::vector<at::Tensor> arguments{integers({batch, count}, [&](int64_t i) { return feed.tokens[i]; }),
                                    integers({batch, count}, position), mask,
                                    integers({}, [&](int64_t /*i*/) { return length; }),
                                    integers({batch}, [&](int64_t row) { return feed.rows[row].slot; })};
  for (size_t form = 0; form < forms_.size(); ++form) {
    // As in eager, a step no longer has the keys before its window, and a prompt leaves them to the model's mask.
    const int64_t window = forms_[form].window,
                  start = window > 0 && count == 1 ? std::max(length + 1 - window, int64_t{0}) : 0;
    const auto place = [&](int64_t row) { return origin(feed.rows[row].slot) + feed.rows[row].past - length + start; };
    arguments.insert(arguments.end(), {pools_[form], mask[0].narrow(0, 0, start > 0 ? window : capacity).clone(),
                                       integers({batch}, place), integers({}, [&](int64_t /*i*/) { return start; })});
  }
  arguments.insert(arguments.end(), states_.begin(), states_.end());
  return arguments;
}

}  // namespace stillrun
