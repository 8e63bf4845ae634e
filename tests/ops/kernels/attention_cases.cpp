#include "ops/kernels/attention/attention.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

enum class Mask { None, Causal, Padding, Transposed, CausalAndSpecial, Sliding, Filled };

Problem attend(Attention work, Mask kind) {
  const std::vector<int64_t> heads_inside{0, 2, 1, 3};
  const int64_t key_heads = work.heads / work.heads_per_key;
  const at::Tensor q = random({work.batch, work.heads, work.queries, work.depth}, heads_inside);
  const at::Tensor k = random({work.batch, key_heads, work.keys, work.depth}, heads_inside);
  const at::Tensor v = random({work.batch, key_heads, work.keys, work.value_depth}, heads_inside);
  const at::Tensor out =
      random({work.batch, work.heads, work.queries, work.value_depth}, heads_inside, kind != Mask::None);

  at::Tensor mask, flags;
  if (kind == Mask::Padding) {
    mask = random({work.batch, 1, 1, work.keys});
    mask.masked_fill_(mask < -0.5, -INFINITY);
  } else if (kind == Mask::Transposed) {
    mask = random({work.heads, work.queries, work.keys}, {0, 2, 1});
  } else if (kind == Mask::CausalAndSpecial) {
    mask = random({work.batch, work.heads, work.queries, work.keys});
    mask.select(2, work.queries / 2).fill_(-INFINITY);
    mask[0][0][work.queries / 2][0] = NAN;
  }
  if (kind == Mask::Sliding || kind == Mask::Filled) {
    flags = guarded((at::arange(work.queries).unsqueeze(1) * 3 - at::arange(work.keys)).abs().gt(9));
    work.hiding = {true, kind == Mask::Sliding ? -std::numeric_limits<float>::infinity() : -1e4F};
    work.flag_strides = {0, 0, flags.stride(0), 1};
    mask = random({work.keys});
  }
  if (mask.defined()) {
    work.has_mask = true;
    work.mask_strides = dims(mask.expand({work.batch, work.heads, work.queries, work.keys}).strides());
  }
  work.causal = kind == Mask::Causal || kind == Mask::CausalAndSpecial;
  work.scale = 0.3F;
  work.q_strides = dims(q.strides());
  work.k_strides = dims(k.strides());
  work.v_strides = dims(v.strides());
  work.out_strides = dims(out.strides());

  const auto eager = [=] {
    if (!work.has_mask) {
      return Tensors{at::scaled_dot_product_attention(q, k, v, {}, 0, work.causal, work.scale, work.heads_per_key > 1)};
    }
    at::Tensor scores = at::matmul(q, k.repeat_interleave(work.heads_per_key, 1).mT()) * work.scale + mask;
    if (work.hiding) {
      scores.masked_fill_(flags, work.hiding->fill);
    }
    if (work.causal) {
      scores.masked_fill_(at::ones({work.queries, work.keys}, at::kBool).triu(1), -INFINITY);
    }
    return Tensors{at::matmul(at::_safe_softmax(scores, -1), v.repeat_interleave(work.heads_per_key, 1))};
  };
  return {.make = [work](Target target) { return make_kernel(work, target); },
          .inputs = {q, k, v, mask, flags},
          .outputs = {out},
          .eager = eager,
          .flops = 2.0 * static_cast<double>(work.batch * work.heads * work.queries * work.keys *
                                             (work.depth + work.value_depth))};
}

void add_case(Cases& cases, const Attention& work, Mask mask, bool is_timed) {
  constexpr std::array kMasks{"plain", "causal", "padding", "transposed_mask", "special", "sliding", "filled"};
  cases.push_back({c10::str("attention/", work.heads, "x", work.queries, "x", work.keys, "x", work.depth, "/",
                            kMasks[static_cast<int>(mask)]),
                   [=] { return attend(work, mask); }, is_timed});
}

}  // namespace

void add_attention_cases(Cases& cases) {
  for (const Attention& work : {Attention{1, 4, 16, 16, 16, 16},
                                {1, 12, 16, 16, 32, 32},
                                {1, 12, 128, 128, 32, 32},
                                {1, 4, 512, 512, 64, 64},
                                {1, 12, 1, 256, 64, 64}}) {
    add_case(cases, work, Mask::None, true);
  }
  for (const Attention& work : {Attention{1, 1, 1, 1, 1, 1},
                                {2, 3, 2, 37, 9, 5},
                                {2, 4, 1, 21, 16, 16, 4},
                                {3, 2, 7, 3, 5, 17},
                                {2, 6, 19, 33, 8, 32, 3},
                                {1, 2, 101, 150, 20, 48},
                                {1, 1, 15, 4500, 4, 3},
                                {1, 1, 701, 1100, 4, 17},
                                {1, 2, 1, 700, 8, 16},
                                {1, 7, 1, 3000, 64, 64, 7},
                                {2, 12, 1, 2100, 24, 20, 12}}) {
    for (const Mask mask : {Mask::None, Mask::Causal, Mask::Padding, Mask::Transposed, Mask::CausalAndSpecial,
                            Mask::Sliding, Mask::Filled}) {
      add_case(cases, work, mask, false);
    }
  }
}

}  // namespace stillrun::kernels::testing
