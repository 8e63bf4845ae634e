#pragma once

#include <span>

#include "ops/kernels/kernel.h"
#include "ops/kernels/quantized/amx_loops.h"

namespace stillrun::kernels {

/// Null unless AMX should multiply so many rows of that depth in words. The first use in a process asks Linux for the
/// tiles, and holds a product on them against one on vectors.
const AmxLoops* amx_for(int64_t rows, int64_t depth, Target target);

/// Whether both kinds of product give what the vectors' tiles do.
bool agrees_with_vectors(const AmxLoops& amx);

/// Writes the segments of a row one after another, as a `WordProduct` wants them.
void stage_for_amx(const float* row, std::span<const Segment> segments, float* to);

/// Keeps the tiles configured on this thread. It does nothing with null.
class AmxScope {
 public:
  explicit AmxScope(const AmxLoops* amx) : amx_(amx) {
    if (amx_ != nullptr) {
      amx_->configure();
    }
  }
  AmxScope(const AmxScope&) = delete;
  AmxScope& operator=(const AmxScope&) = delete;
  ~AmxScope() {
    if (amx_ != nullptr) {
      amx_->release();
    }
  }

 private:
  const AmxLoops* amx_;
};

}  // namespace stillrun::kernels
