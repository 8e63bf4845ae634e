#pragma once

#include "ops/kernels/attention/attention_loops.h"
#include "ops/kernels/kernel.h"
#include "ops/kernels/pointwise/elementwise_types.h"

namespace stillrun::kernels {

/// `softmax(scale * q @ k.T + mask) @ v` in float32, with no size 0. The inputs are q, k, v, then the mask and the
/// flags, either of which may be null. Strides are over [batch, head, position, feature] and are 1 along the features.
/// Those of the mask and the flags are any, over [batch, head, query, key].
///
/// Keys that are hidden from some neighbouring queries may be left unread, so a NaN there need not reach the output.
struct Attention {
  int64_t batch = 0, heads = 0, queries = 0, keys = 0, depth = 0, value_depth = 0;
  int64_t heads_per_key = 1;  ///< Head `h` reads head `h / heads_per_key` of k and v.
  /// If not 0, k and v have so many rows along their first axis, and a sixth input has the index of one for each row of
  /// the batch. A negative index counts from the end.
  int64_t pool_rows = 0;
  Dims q_strides, k_strides, v_strides, mask_strides, flag_strides, out_strides;
  float scale = 1;
  bool has_mask = false;
  std::optional<Hiding> hiding;  ///< Present if the flags are.
  bool causal = false;           ///< Query `i` sees keys 0 to `i`.
  bool blind_gives_nan = false;  ///< A query whose scores are all -inf gives NaN, not zeros.
  bool may_round = false;        ///< The operands of both products, to bfloat16, where that is quicker.
  Element k_element = Element::Float, v_element = Element::Float;  ///< Either may be a half, as a cache is.
};

KernelPtr make_kernel(const Attention& work, Target target);

}  // namespace stillrun::kernels
