#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <map>
#include <mutex>
#include <unordered_set>

#include "ops/kernels/kernel.h"
#include "runtime/graph/code.h"

namespace stillrun {

/// A constant in the form that `kernel` wants.
at::Tensor pack_constant(const kernels::Kernel& kernel, const float* source);

/// The memory of a model's constants, which all its plans share.
///
/// A weight that kernels read only in packed form gives up its *source*, the memory that it came in, so there is one
/// copy of it. Whoever else wants its elements must call `keep` first, which rebuilds the source from the packed form.
class Weights {
 public:
  /// Takes in the constants of a method. All must be added before the first plan is made.
  void add(const Code& code);

  /// From now on, the elements of each weight in `value` can be read. Other tensors are ignored.
  void keep(const c10::IValue& value);

  /// The packed form of the matrix or filters that start `offset` floats into the weight's storage.
  /// `whole` tells that they take up all of it.
  at::Tensor packed(const at::Tensor& weight, int64_t offset, bool whole, const kernels::KernelPtr& kernel);

  /// Every weight can be read while `action` runs. It must not plan.
  void with_sources(c10::function_ref<void()> action);

  /// Of the sources and packed forms now held.
  size_t bytes() const;

 private:
  struct Weight {
    c10::Storage source;
    bool kept = false;
    std::map<std::pair<int64_t, std::vector<int64_t>>, at::Tensor> forms;  // By offset and format.
    at::Tensor whole;                                                      // A form that holds every element,
    kernels::KernelPtr packer;                                             // and the kernel that made it.
  };

  void add(const c10::IValue& value, bool kept, std::unordered_set<const void*>& objects);
  void drop_source(Weight& weight) const;
  static void restore_source(Weight& weight);

  mutable std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Weight> weights_;
  bool aliases_known_ = true;  // A sparse tensor or a custom class could hold any weight unseen.
};

}  // namespace stillrun
