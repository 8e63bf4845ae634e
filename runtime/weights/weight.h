#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>

#include <map>
#include <mutex>
#include <set>

#include "ops/kernels/formats/packing.h"
#include "ops/kernels/kernel.h"

namespace stillrun {

/// A part of a weight that is packed into panels.
struct Placement {
  int64_t offset = 0;  ///< In elements, from the start of the storage.
  kernels::PanelLayout layout;
  c10::ScalarType dtype = c10::kFloat;  ///< Or a half.

  /// In bytes.
  int64_t start() const { return offset * static_cast<int64_t>(c10::elementSize(dtype)); }

  /// That which loses nothing.
  kernels::Encoding exact_encoding() const;

  auto operator<=>(const Placement&) const = default;
};

struct Panels {
  kernels::Encoding encoding;
  c10::Storage bytes;
};

/// Whether each element of a storage of that size lies in one of the parts.
bool cover(const std::set<Placement>& parts, size_t bytes);

/// One constant storage, in each form that is held. Any number of models and threads may share it.
///
/// Once its panels hold every element, the storage gives up its memory, so there is one copy. Whoever reads the plain
/// elements must hold a lease, which unpacks them if need be.
class Weight : public std::enable_shared_from_this<Weight> {
 public:
  using Lease = std::shared_ptr<void>;

  /// If there are `panels`, they cover the storage, which may have no memory.
  explicit Weight(c10::Storage plain, std::map<Placement, Panels> panels = {});

  const c10::Storage& storage() const { return plain_; }

  Lease lease();

  /// Another weight, whose elements are what these parts round to. They cover the storage.
  std::shared_ptr<Weight> rounded(const std::map<Placement, kernels::Recipe>& recipes);

  /// It was made so, and only its panels store it at its real size.
  bool is_rounded() const { return is_rounded_; }

  /// That in which `panels` gives the part.
  kernels::Encoding encoding_of(const Placement& part) const;

  /// Whether it holds the bytes of `other`.
  bool equals(const c10::Storage& other) const;

  /// Moves whatever it holds plain to memory of its own. No plan may be using it yet.
  void stop_borrowing();

  /// Each makes the form if it is not held, and holds it from then on.
  Panels panels(const Placement& part);
  c10::Storage derived(int64_t offset, c10::ScalarType dtype, const kernels::Kernel& kernel);

  /// Frees the derived forms that no plan uses.
  void trim();

  size_t bytes() const;

  /// Of the form that it came in, if that was panels, and else of some form.
  const void* address() const;

 private:
  // These need the mutex.
  const std::byte* plain_bytes();
  void drop_plain_if_unneeded();

  mutable std::mutex mutex_;
  const c10::Storage plain_;
  std::map<Placement, Panels> panels_;
  std::map<std::pair<int64_t, std::vector<int64_t>>, c10::Storage> derived_;  // By offset and format.
  bool is_covered_;
  const bool is_rounded_;
  int leases_ = 0;
};

}  // namespace stillrun
