// A tensor's version misses writes through `.data`, inference tensors and fused optimisers. But whoever writes must ask
// the storage for a mutable pointer, and a storage can be given a function to call, once, when that next happens.

#include <c10/core/CPUAllocator.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <mutex>

#include "torch_ext/watch.h"

namespace py = pybind11;

namespace stillrun {
namespace {

/// Counts how often a storage's function has been called or set. Any number of watches share it.
using Counter = std::atomic<uint64_t>;

class Counters {
 public:
  static Counters& of_process() {
    static Counters& counters = *new Counters;  // Other threads may write while the process exits.
    return counters;
  }

  /// From now on it counts the storage's next write.
  std::shared_ptr<Counter> arm(c10::StorageImpl& storage) {
    const std::scoped_lock lock(mutex_);
    if (counters_.size() >= next_sweep_) {
      std::erase_if(counters_, [](const auto& entry) { return entry.second.expired(); });
      next_sweep_ = 2 * counters_.size();
    }
    std::shared_ptr<Counter> counter = counters_[&storage].lock();
    counters_[&storage] = counter = counter ? counter : std::make_shared<Counter>();
    if (!storage.has_materializer()) {  // Copy-on-write may have set its own, which a write clears all the same.
      ++*counter;
      storage.set_materializer([](c10::StorageImpl* written) { of_process().count(written); });
    }
    return counter;
  }

 private:
  Counters() {
    const auto unlock = [] { of_process().mutex_.unlock(); };
    pthread_atfork([] { of_process().mutex_.lock(); }, unlock, unlock);
  }

  void count(const c10::StorageImpl* storage) {
    const std::scoped_lock lock(mutex_);
    const auto found = counters_.find(storage);
    if (const std::shared_ptr<Counter> counter = found == counters_.end() ? nullptr : found->second.lock()) {
      ++*counter;
    }
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, std::weak_ptr<Counter>> counters_;
  size_t next_sweep_ = 0;
};

/// Its references are weak, and keep the addresses from being used again.
struct WatchedTensor {
  WatchedTensor(const at::Tensor& given, bool sees_writes)
      : tensor(given.getIntrusivePtr()),
        storage(given.has_storage() ? given.storage().getWeakStorageImpl() : decltype(storage)::reclaim(nullptr)),
        counter(sees_writes && given.has_storage() ? Counters::of_process().arm(*storage._unsafe_get_target())
                                                   : nullptr),
        count(counter ? counter->load() : 0),
        version(sees_writes ? version_of(*tensor._unsafe_get_target()) : -1),
        layout(layout_of(*tensor._unsafe_get_target())) {}

  static int64_t version_of(const c10::TensorImpl& tensor) {
    return tensor.version_counter().enabled() ? tensor.version_counter().current_version() : 0;
  }

  /// A digest of the dtype, the offset, the sizes and the strides.
  static uint64_t layout_of(const c10::TensorImpl& tensor) {
    uint64_t digest = static_cast<uint64_t>(tensor.dtype().toScalarType());
    const auto add = [&](int64_t number) { digest = (digest ^ digest >> 29) * 0x9e3779b97f4a7c15 + number; };
    if (tensor.has_storage() && !tensor.is_nested()) {
      add(tensor.storage_offset());
      std::ranges::for_each(tensor.sizes(), add);
      std::ranges::for_each(tensor.strides(), add);
    }
    return digest;
  }

  [[gnu::always_inline]] void prefetch() const {
    for (size_t byte = 0; byte < sizeof(c10::TensorImpl); byte += 64) {
      __builtin_prefetch(reinterpret_cast<const char*>(tensor._unsafe_get_target()) + byte);
    }
    if (counter) {
      __builtin_prefetch(counter.get());
      __builtin_prefetch(reinterpret_cast<const char*>(storage._unsafe_get_target()) + sizeof(c10::StorageImpl) - 1);
    }
  }

  bool has_changed() const {
    const c10::TensorImpl& now = *tensor._unsafe_get_target();
    if (tensor.expired() || now.unsafe_storage().unsafeGetStorageImpl() != storage._unsafe_get_target() ||
        layout_of(now) != layout) {
      return true;
    }
    return (version >= 0 && version_of(now) != version) ||
           (counter && (*counter != count || !storage._unsafe_get_target()->has_materializer()));
  }

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  std::shared_ptr<Counter> counter;
  uint64_t count;
  int64_t version;
  uint64_t layout;
};

class WriteWatch {
 public:
  /// Of `laid_out` it sees only a new storage, dtype, shape or strides.
  WriteWatch(const std::vector<at::Tensor>& tensors, const std::vector<at::Tensor>& laid_out) {
    std::ranges::for_each(tensors, [&](const at::Tensor& tensor) { tensors_.emplace_back(tensor, true); });
    std::ranges::for_each(laid_out, [&](const at::Tensor& tensor) { tensors_.emplace_back(tensor, false); });
  }

  /// After a call of a large model none of the tensors is in a cache, so they are fetched ahead.
  bool sees_change() const {
    constexpr size_t kAhead = 8;
    for (size_t i = 0; i < tensors_.size(); ++i) {
      tensors_[std::min(i + kAhead, tensors_.size() - 1)].prefetch();
      if (tensors_[i].has_changed()) {
        return true;
      }
    }
    return false;
  }

 private:
  std::vector<WatchedTensor> tensors_;
};

}  // namespace

void add_write_watch(py::module_& module) {
  py::class_<WriteWatch>(module, "WriteWatch")
      .def(py::init<const std::vector<at::Tensor>&, const std::vector<at::Tensor>&>())
      .def("sees_change", &WriteWatch::sees_change);
  module.def("owns_memory", [](const at::Tensor& tensor) {
    return tensor.storage().data_ptr().get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
  });
  module.def("address_of",
             [](const at::Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.storage().data()); });
}

}  // namespace stillrun
