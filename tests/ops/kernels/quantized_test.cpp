// CMake builds this twice: on the real instructions, and with STILLRUN_EMULATE_DOTS on those that the CPU may lack.

#include <sys/auxv.h>

#include <cstring>

#include "ops/kernels/attention/attention.h"
#include "ops/kernels/quantized/amx.h"
#include "ops/kernels/quantized/quantized_gemm.h"
#include "tests/ops/kernels/harness.h"

namespace stillrun::kernels::testing {
namespace {

using Inputs = Encoding::Inputs;

/// With every extension, if those are emulated. One that has AMX comes without it too.
std::vector<Target> extended_targets() {
  std::vector<Target> all;
  for (Target target : targets()) {
#if defined(STILLRUN_EMULATE_DOTS)
    target.extensions = {true, true, true, true, true};
#endif
    target.vendor = Vendor::Amd;
    if (target.extensions.amx && target.isa == Isa::Avx512) {
      all.push_back(target);
    }
    target.extensions.amx = false;
    all.push_back(target);
  }
  return all;
}

/// Calls `check` with each way to multiply that each instruction set has here.
template <class Check>
void for_each_dot(std::initializer_list<Dot> dots, const Check& check) {
  for (const Target& target : extended_targets()) {
    for (const Dot dot : dots) {
      if (can_multiply(dot, target) && (!target.extensions.amx || dot == Dot::Vnni || dot == Dot::BFloat16)) {
        SCOPED_TRACE(c10::str(describe(target), ", dot ", static_cast<int>(dot), target.extensions.amx ? ", AMX" : ""));
        check(target, dot);
      }
    }
  }
}

constexpr std::initializer_list<Dot> kIntegerDots = {Dot::Widened, Dot::SevenBits, Dot::Vnni, Dot::Signed};

/// Half of them at either end of `[low, high]`, or all at one.
enum class Values : uint8_t { Mixed, Lowest, Highest };

at::Tensor integers(Values kind, at::IntArrayRef sizes, int64_t low, int64_t high) {
  const int64_t margin = (high - low) / 2;
  return kind == Values::Mixed ? at::randint(low - margin, high + margin + 1, sizes, at::kDouble).clamp(low, high)
                               : at::full(sizes, kind == Values::Lowest ? low : high, at::kDouble);
}

at::Tensor scales_in(const at::Tensor& buffer, const ActivationFormat& activations, int64_t rows) {
  return buffer.slice(0, activations.scales_offset(rows)).view(at::kFloat).view({-1, 2});
}

/// With scales of 1. The bytes that pad a row are 255, as they may be anything.
at::Tensor buffer_of(const at::Tensor& rows, const at::Tensor& zeros, const ActivationFormat& activations) {
  const int64_t count = rows.size(0);
  const at::Tensor buffer = at::full({activations.bytes(count, zeros.size(0))}, 255, at::kByte);
  buffer.as_strided(rows.sizes(), {activations.row_bytes(), 1}).copy_(rows);
  scales_in(buffer, activations, count).select(1, 0).fill_(1);
  scales_in(buffer, activations, count).select(1, 1).view(at::kInt).copy_(zeros.flatten());
  return guarded(buffer);
}

at::Tensor run(KernelPtr kernel, const at::Tensor& bytes, const at::Tensor& weight, const at::Tensor& like) {
  const at::Tensor out = guarded(like.to(at::kFloat)).fill_(NAN);
  const Recipe own_scales{.scales = std::vector<float>(out.size(1), 1)};
  Call(std::move(kernel), {bytes, weight.to(at::kFloat), {}, {}, {}}, {out}, own_scales).run();
  return out;
}

void check_product(Target target, ActivationFormat activations, Format format, int64_t rows, int64_t columns,
                   Values left, Values right) {
  const auto top = static_cast<int64_t>(activations.top());
  const int64_t depth = activations.width;
  const at::Tensor bytes = integers(left, {rows, depth}, 0, top);
  // The zero is at the other end, so the differences are as large as can be.
  const at::Tensor zeros = top - integers(left, {rows, activations.groups()}, 0, top);
  // The grid of nibbles is chosen from the values, so each run of these has both its ends.
  const at::Tensor weight =
      integers(right, {depth, columns}, format == Format::Int4 ? 0 : -128, format == Format::Int4 ? 15 : 127);
  if (format == Format::Int4) {
    weight.slice(0, 0, depth, 4).fill_(0);
    weight.slice(0, 1, depth, 4).fill_(15);
    weight.mul_(17).sub_(128);
  }
  const at::Tensor expected = (bytes - zeros.repeat_interleave(activations.group, 1).slice(1, 0, depth)).mm(weight);
  const Gemm work{{rows, columns}, depth, {depth, 1}, {columns, 1},
                  {columns, 1},    true,  {},         {format, Inputs::Quantized}};
  const at::Tensor out =
      run(make_quantized_kernel(work, {activations}, target), buffer_of(bytes, zeros, activations), weight, expected);
  EXPECT_TRUE(close(out, expected.to(at::kFloat), 0)) << name(format) << " " << rows << "x" << depth << "x" << columns;
}

#if defined(__aarch64__)
TEST(ActivationFormat, FollowsTheFlagsThatLinuxReports) {
  const auto dot = [](const Encoding& encoding) {
    const auto activations =
        ActivationFormat::of(PanelLayout::of_matrix(64, 16, 16, 1), encoding, nullptr, false, 1, {});
    return activations ? std::optional(activations->dot) : std::nullopt;
  };
  for (const Format format : {Format::Int8, Format::Int4}) {
    EXPECT_EQ(dot({format, Inputs::Quantized}), getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? Dot::Signed : Dot::Widened);
  }
  EXPECT_EQ(dot({Format::BFloat16}) == Dot::BFloat16, (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0);
}
#endif

TEST(QuantizedGemm, IsExactOnEveryTile) {
  at::manual_seed(0);
  for_each_dot(kIntegerDots, [](Target target, Dot dot) {
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 19, 71}) {
      for (const auto& [depth, group, columns] :
           {std::array{1, 1, 3}, {37, 37, 117}, {300, 128, 70}, {164, 32, 33}, {160, 128, 275}}) {
        const ActivationFormat activations{.dot = dot, .width = depth, .group = group};
        check_product(target, activations, Format::Int8, rows, columns, Values::Mixed, Values::Mixed);
        if (depth % 4 == 0) {
          check_product(target, activations, Format::Int4, rows, columns, Values::Mixed, Values::Mixed);
        }
      }
    }
  });
}

TEST(QuantizedGemm, IsExactInEachWayToStreamLargeWeights) {
  at::manual_seed(0);
  for_each_dot(kIntegerDots, [](Target target, Dot dot) {
    for (const Vendor vendor : {Vendor::Amd, Vendor::Intel}) {
      target.vendor = vendor;
      for (const auto& [rows, depth, group] : {std::array{1, 160, 160},
                                               {2, 352, 128},
                                               {3, 149, 32},
                                               {6, 224, 96},
                                               {7, 352, 128},
                                               {9, 160, 32},
                                               {16, 149, 149}}) {
        const ActivationFormat activations{.dot = dot, .width = depth, .group = group};
        check_product(target, activations, depth % 32 == 0 ? Format::Int4 : Format::Int8, rows, 531, Values::Mixed,
                      Values::Mixed);
      }
    }
  });
}

TEST(QuantizedGemm, TheLongestSumOfTheLargestValuesIsExact) {
  for_each_dot(kIntegerDots, [](Target target, Dot dot) {
    const ActivationFormat activations{.dot = dot, .width = kLongestSum, .group = kLongestSum};
    for (const Values left : {Values::Lowest, Values::Highest}) {
      for (const Values right : {Values::Lowest, Values::Highest}) {
        check_product(target, activations, Format::Int8, 2, 3, left, right);
      }
    }
  });
}

TEST(QuantizedConvolution, IsExactWithTheZeroOfEachImageInItsPadding) {
  at::manual_seed(0);
  for_each_dot(kIntegerDots, [](Target target, Dot dot) {
    for (const auto& [channels, groups, size, stride, dilation, padding] : {std::array<int64_t, 6>{3, 1, 7, 2, 1, 3},
                                                                            {16, 2, 3, 1, 2, 2},
                                                                            {21, 1, 1, 2, 1, 0},
                                                                            {8, 1, 2, 1, 1, 3},
                                                                            {21, 1, 3, 1, 2, 1}}) {
      const ActivationFormat activations{.dot = dot, .by_image = true, .width = channels, .group = channels};
      const auto top = static_cast<int64_t>(activations.top());
      const at::Tensor bytes = integers(Values::Mixed, {3, 9, 11, channels}, 0, top);
      const at::Tensor zeros = at::tensor({int64_t{0}, top / 3, top}).view({3, 1, 1, 1});
      const at::Tensor weight = integers(Values::Mixed, {38, channels / groups, size, size}, -128, 127);
      const at::Tensor images = (bytes - zeros).permute({0, 3, 1, 2});
      const at::Tensor expected =
          at::conv2d(images, weight, {}, stride, padding, dilation, groups).contiguous(at::MemoryFormat::ChannelsLast);
      const Convolution work{.window = {dims(images.sizes()),
                                        dims(images.strides()),
                                        dims(expected.sizes()),
                                        dims(expected.strides()),
                                        {size, size},
                                        {stride, stride},
                                        {dilation, dilation},
                                        {padding, padding}},
                             .groups = groups,
                             .weight_strides = dims(weight.strides()),
                             .encoding = {Format::Int8, Inputs::Quantized}};
      const at::Tensor out = run(make_quantized_kernel(work, {activations}, target),
                                 buffer_of(bytes.flatten(0, 2), zeros, activations), weight, expected);
      EXPECT_TRUE(close(out, expected.to(at::kFloat), 0)) << channels << " channels";
    }
  });
}

at::Tensor quantized(const at::Tensor& floats, const ActivationFormat& activations, Target target) {
  const at::Tensor buffer =
      guarded(at::full({activations.bytes(floats.numel() / activations.width, floats.size(0))}, 255, at::kByte));
  Call(make_kernel(Quantize{dims(floats.sizes()), dims(floats.strides()), activations}, target), {guarded(floats)},
       {buffer})
      .run();
  return buffer;
}

TEST(QuantizedGemm, RoundsBothOperandsToBFloat16) {
  at::manual_seed(0);
  for_each_dot({Dot::BFloat16}, [](Target target, Dot dot) {
    for (const auto& [rows, depth, columns] :
         {std::array<int64_t, 3>{1, 1, 3}, {7, 37, 117}, {23, 64, 70}, {50, 77, 35}, {1, 131, 300}, {5, 200, 201}}) {
      const ActivationFormat activations{.dot = dot, .width = depth, .group = depth};
      const at::Tensor left = at::randn({rows, depth}), weight = at::randn({depth, columns});
      const at::Tensor expected = left.to(at::kBFloat16).to(at::kFloat).mm(weight.to(at::kBFloat16).to(at::kFloat));
      const Gemm work{{rows, columns}, depth, {depth, 1}, {columns, 1}, {columns, 1}, true, {}, {Format::BFloat16}};
      EXPECT_TRUE(close(run(make_quantized_kernel(work, {activations}, target), quantized(left, activations, target),
                            weight, expected),
                        expected));
    }
  });
}

TEST(Attention, RoundsItsOperandsToBFloat16) {
  at::manual_seed(0);
  for_each_dot({Dot::BFloat16}, [](Target target, Dot /*dot*/) {
    for (const auto& [queries, keys, depth] : {std::array<int64_t, 3>{48, 49, 32}, {77, 601, 41}}) {
      const at::Tensor q = guarded(at::randn({1, 2, queries, depth})), k = guarded(at::randn({1, 1, keys, depth}));
      const at::Tensor v = guarded(at::randn({1, 1, keys, depth}).to(at::kBFloat16)), out = guarded(q);
      const at::Tensor flags = guarded((at::arange(keys) - 7 * at::arange(queries).unsqueeze(1) % keys).abs().lt(40));
      const KernelPtr kernel = make_kernel(Attention{.batch = 1,
                                                     .heads = 2,
                                                     .queries = queries,
                                                     .keys = keys,
                                                     .depth = depth,
                                                     .value_depth = depth,
                                                     .heads_per_key = 2,
                                                     .q_strides = dims(q.strides()),
                                                     .k_strides = dims(k.strides()),
                                                     .v_strides = dims(v.strides()),
                                                     .flag_strides = {0, 0, keys, 1},
                                                     .out_strides = dims(out.strides()),
                                                     .scale = 0.2F,
                                                     .hiding = Hiding{false, -INFINITY},
                                                     .may_round = true,
                                                     .v_element = Element::BFloat16},
                                           target);
      EXPECT_EQ(kernel->name(), target.extensions.amx ? "amx_attention" : "bfloat16_attention");
      Call(kernel, {q, k, v, {}, flags}, {out}).run();
      const auto rounded = [](const at::Tensor& x) { return x.to(at::kBFloat16).to(at::kFloat); };
      const at::Tensor scores = (rounded(q).matmul(rounded(k).mT()) * 0.2).masked_fill(flags.logical_not(), -INFINITY);
      EXPECT_TRUE(close(out, scores.softmax(-1).matmul(rounded(v)), 4e-3)) << keys << " keys";
    }
  });
}

TEST(Amx, TakesManyRowsAndGivesTheVectorsBitsThroughAWholeEpilogue) {
  at::manual_seed(0);
  for_each_dot({Dot::Vnni}, [](Target target, Dot dot) {
    constexpr int64_t kDepth = 200, kColumns = 90;
    const ActivationFormat activations{.dot = dot, .width = kDepth, .group = 64};
    for (const int64_t rows : {15, 16, 45}) {
      const at::Tensor bytes = quantized(at::randn({rows, kDepth}), activations, target);
      const at::Tensor weight = at::randn({kDepth, kColumns}), bias = at::randn({kColumns});
      const at::Tensor addend = at::randn({rows, kColumns});
      const Epilogue epilogue{0.5, true, 2, {kColumns, 1}, {&elementwise_op("gelu")}};
      const Gemm work{{rows, kColumns}, kDepth, {kDepth, 1}, {kColumns, 1},
                      {kColumns, 1},    true,   epilogue,    {Format::Int8, Inputs::Quantized}};
      const auto result = [&](Target on) {
        const KernelPtr kernel = make_quantized_kernel(work, {activations}, on);
        EXPECT_EQ(kernel->name(), on.extensions.amx && rows >= 16 ? "amx_gemm" : "quantized_gemm");
        at::Tensor out = guarded(addend);
        Call(kernel, {bytes, weight, {}, guarded(bias), guarded(addend)}, {out}).run();
        return out;
      };
      Target vectors = target;
      vectors.extensions.amx = false;
      EXPECT_TRUE(result(target).equal(result(vectors))) << rows << " rows";
    }
  });
}

TEST(Amx, IsRefusedIfItDiffersFromVectors) {
  for (const Target& target : extended_targets()) {
    if (const AmxLoops* amx = amx_for(16, 16, target)) {
      AmxLoops broken = *amx;
      broken.multiply_bfloat16 = [](const WordProduct& /*product*/) {};
      EXPECT_TRUE(agrees_with_vectors(*amx));
      EXPECT_FALSE(agrees_with_vectors(broken));
    }
  }
}

TEST(ActivationFormat, RoundsToBFloat16OnlyWhereThatIsQuicker) {
  for (Target target : extended_targets()) {
    const bool can = can_multiply(Dot::BFloat16, target);
    EXPECT_EQ(bfloat16_pays(64, 256, target), can);
    target.vendor = Vendor::Intel;
    EXPECT_EQ(bfloat16_pays(4, 256, target), can);
    EXPECT_EQ(bfloat16_pays(64, 256, target), target.extensions.amx);
  }
}

TEST(Quantize, ValuesLieWithinHalfAStepAndOnlyTheSampleWithNanIsSpoilt) {
  at::manual_seed(0);
  for_each_dot({Dot::Widened, Dot::SevenBits}, [](Target target, Dot dot) {
    for (const bool by_image : {false, true}) {
      for (const int64_t width : {3, 70, 150}) {
        const ActivationFormat activations{
            .dot = dot, .by_image = by_image, .width = width, .group = by_image ? width : 64};
        const at::Tensor planes = at::randn({5, width, 6, 7}).permute({0, 2, 3, 1});
        const at::Tensor floats = width == 70 ? planes.contiguous() : planes;
        floats[1].zero_();
        floats[2] *= 1e30;
        floats[3][2][3][width - 1] = NAN;
        floats[4][0][0][0] = -INFINITY;
        const int64_t rows = floats.numel() / width;
        const at::Tensor buffer = quantized(floats, activations, target), scales = scales_in(buffer, activations, rows);
        const auto spread = [&](const at::Tensor& values) {
          return by_image ? values.view({5, 1, 1, 1}).expand_as(floats)
                          : values.view({rows, -1}).repeat_interleave(64, 1).slice(1, 0, width).reshape_as(floats);
        };
        const at::Tensor steps = spread(scales.select(1, 0).contiguous());
        const at::Tensor bytes =
            buffer.as_strided({rows, width}, {activations.row_bytes(), 1}).to(at::kFloat).view_as(floats);
        const at::Tensor errors =
            ((bytes - spread(scales.select(1, 1).view(at::kInt).contiguous())) * steps - floats) / steps;
        EXPECT_LE(errors.slice(0, 0, 3).abs().max().item<float>(), 0.501F);
        EXPECT_LE(bytes.max().item<float>(), activations.top());
        EXPECT_LE(steps[0].max().item<float>(),
                  (floats[0].max() - floats[0].min()).item<float>() * 1.001F / activations.top());
        EXPECT_TRUE(steps.isnan().masked_select(floats.isfinite().logical_not()).all().item<bool>());
        EXPECT_EQ(scales.select(1, 0).isnan().sum().item<int64_t>(), 2);
      }
    }
  });
}

}  // namespace
}  // namespace stillrun::kernels::testing
