#pragma once

#include <ATen/core/Tensor.h>

#include "runtime/generate/scheduler.h"
#include "runtime/generate/spec.h"

namespace stillrun {

/// The keys, values and states of many sequences, each in a slot of its own.
///
/// The keys of one form lie in one *pool*, over [part, head, position, depth]. A slot is a stretch of its positions,
/// with a gap on either side. So a window that ends with a sequence shows it padded on the left, and shows nothing
/// of another. The pools are address space: only pages that hold tokens take memory.
class KvCache {
 public:
  /// Each slot can hold so many tokens.
  KvCache(const DecoderSpec& spec, int64_t slots, int64_t tokens);

  /// The memory that a slot in use takes, and that which each token adds.
  static int64_t slot_bytes(const DecoderSpec& spec);
  static int64_t token_bytes(const DecoderSpec& spec);

  void apply(const SlotEdit& edit);

  /// What a decoder's programs take:
  /// - the tokens, their positions, the mask of a batch that is padded on the left, its length so far, and the slots;
  /// - for each form of keys: the pool, a tensor as long as the windows, where each row's window lies in the pool,
  ///   and the position in the batch at which those start;
  /// - for each state, that of every slot.
  std::vector<at::Tensor> arguments(const Feed& feed) const;

 private:
  int64_t origin(int64_t slot) const { return (2 * slot + 1) * room_; }

  std::vector<DecoderSpec::Keys> forms_;
  bool has_states_;
  int64_t tokens_;
  int64_t room_;  // The positions of a slot, and of a gap. They take whole pages.
  std::vector<at::Tensor> pools_, states_;
};

}  // namespace stillrun
