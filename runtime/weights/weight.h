#pragma once

#include <c10/core/Storage.h>

#include <map>
#include <mutex>
#include <set>

#include "ops/kernels/kernel.h"

namespace stillrun {

/// A part of a weight that is packed into panels.
struct Placement {
  int64_t offset = 0;  ///< In floats, from the start of the storage.
  kernels::PanelLayout layout;

  auto operator<=>(const Placement&) const = default;
};

/// Whether each float of a storage of that size lies in one of the parts.
bool cover(const std::set<Placement>& parts, size_t bytes);

/// One constant storage, in each form that is held. Any number of models and threads may share it.
///
/// Once its panels hold every element, the storage gives up its memory, so there is one copy. Whoever reads the plain
/// elements must hold a lease, which unpacks them if need be.
class Weight : public std::enable_shared_from_this<Weight> {
 public:
  using Lease = std::shared_ptr<void>;

  /// If there are `panels`, they cover the storage, which may have no memory.
  explicit Weight(c10::Storage plain, std::map<Placement, c10::Storage> panels = {});

  const c10::Storage& storage() const { return plain_; }

  Lease lease();

  /// Whether it holds the bytes of `other`.
  bool equals(const c10::Storage& other) const;

  /// Moves whatever it holds plain to memory of its own. No plan may be using it yet.
  void stop_borrowing();

  /// Each makes the form if it is not held, and holds it from then on.
  c10::Storage panels(const Placement& part);
  c10::Storage derived(int64_t offset, const kernels::Kernel& kernel);

  /// Frees the derived forms that no plan uses.
  void trim();

  size_t bytes() const;

 private:
  // These need the mutex.
  const float* plain_floats();
  void drop_plain_if_unneeded();

  mutable std::mutex mutex_;
  const c10::Storage plain_;
  std::map<Placement, c10::Storage> panels_;
  std::map<std::pair<int64_t, std::vector<int64_t>>, c10::Storage> derived_;  // By offset and format.
  bool is_covered_;
  int leases_ = 0;
};

}  // namespace stillrun
