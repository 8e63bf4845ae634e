#include "runtime/weights/sharing.h"

#include <pthread.h>

#include <unordered_map>

namespace stillrun {
namespace {

class Offers {
 public:
  static Offers& of_process() {
    static Offers& offers = *new Offers;  // Other threads may compile while the process exits.
    return offers;
  }

  void add(const c10::Storage& storage, const std::shared_ptr<Weight>& weight) {
    const std::scoped_lock lock(mutex_);
    if (offers_.size() >= next_sweep_) {
      std::erase_if(offers_, [](const auto& entry) { return entry.second.weight.expired(); });
      next_sweep_ = 2 * offers_.size();
    }
    offers_.insert_or_assign(storage.unsafeGetStorageImpl(), Offer{storage.getWeakStorageImpl(), weight});
  }

  std::shared_ptr<Weight> find(const c10::Storage& storage) {
    const std::scoped_lock lock(mutex_);
    const auto found = offers_.find(storage.unsafeGetStorageImpl());
    return found == offers_.end() ? nullptr : found->second.weight.lock();
  }

 private:
  struct Offer {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // It keeps the address from being used again.
    std::weak_ptr<Weight> weight;
  };

  Offers() {
    const auto unlock = [] { of_process().mutex_.unlock(); };
    pthread_atfork([] { of_process().mutex_.lock(); }, unlock, unlock);
  }

  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Offer> offers_;
  size_t next_sweep_ = 0;
};

}  // namespace

void offer_weight(const std::shared_ptr<Weight>& weight, const c10::Storage& source) {
  Offers::of_process().add(weight->storage(), weight);
  if (source) {
    Offers::of_process().add(source, weight);
  }
}

std::shared_ptr<Weight> find_weight_on(const c10::Storage& storage) {
  std::shared_ptr<Weight> weight = Offers::of_process().find(storage);
  return weight && weight->storage().is_alias_of(storage) ? weight : nullptr;
}

std::shared_ptr<Weight> find_offered_weight(const c10::Storage& storage) {
  // No version counts a write through `.data` or NumPy, so only the bytes can tell.
  std::shared_ptr<Weight> weight = Offers::of_process().find(storage);
  return weight && (weight->storage().is_alias_of(storage) || weight->equals(storage)) ? weight : nullptr;
}

}  // namespace stillrun
