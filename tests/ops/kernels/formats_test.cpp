#include <set>

#include "ops/kernels/convolution/convolution.h"
#include "ops/kernels/product/gemm.h"
#include "tests/ops/kernels/harness.h"

namespace stillrun::kernels::testing {
namespace {

/// Each with the most error that it may leave in normal weights, as a share of their norm.
const std::pair<Encoding, double> kEncodings[] = {
    {{Format::BFloat16}, 0.003}, {{Format::Float16}, 0.0004},
    {{Format::Int8}, 0.01},      {{.format = Format::Int8, .group = 32}, 0.007},
    {{Format::Int4}, 0.09},      {{.format = Format::Int4, .group = 64}, 0.09}};

at::Tensor rounded(const at::Tensor& weight, const PanelLayout& layout, const Recipe& recipe) {
  const at::Tensor packed = guarded(at::empty({PanelParts(layout, recipe.encoding).floats})),
                   back = at::zeros_like(weight);
  pack(layout, recipe, Format::Float32, weight.data_ptr(), packed.data_ptr<float>());
  unpack(layout, recipe.encoding, packed.data_ptr<float>(), Format::Float32, back.data_ptr());
  return back;
}

TEST(Formats, AProductOfFloatsReadsWhatUnpackingGives) {
  at::manual_seed(0);
  for (const auto& [encoding, most_error] : kEncodings) {
    for (const auto& [rows, depth, columns] : {std::array<int64_t, 3>{1, 44, 19}, {15, 1100, 70}}) {
      const at::Tensor left = at::randn({rows, depth}), weight = at::randn({columns, depth}).t();
      const Gemm work{{rows, columns}, depth, {depth, 1}, {1, depth}, {columns, 1}, true, {}, encoding};
      const at::Tensor back = rounded(weight, panels_of(work), {encoding});
      EXPECT_LT(((back - weight).norm() / weight.norm()).item<double>(), most_error) << name(encoding.format);
      for (const Target target : targets()) {
        const at::Tensor out = guarded(at::empty({rows, columns}));
        Call(make_kernel(work, target), {guarded(left), weight, {}, {}, {}}, {out}).run();
        EXPECT_TRUE(close(out, left.mm(back))) << name(encoding.format) << ", " << describe(target);
      }
    }
  }
}

TEST(Formats, SoDoesEachMethodOfConvolution) {
  at::manual_seed(0);
  std::set<std::string> methods;
  for (const auto& [encoding, most_error] : kEncodings) {
    for (const auto& [channels, side, dilation] : {std::array<int64_t, 3>{3, 9, 1}, {24, 20, 1}, {12, 5, 4}}) {
      const at::Tensor images = at::randn({2, channels, side, side}), weight = at::randn({35, channels, 3, 3});
      images[0][0][4][4] = 1e7;  // Winograd's method computes the tiles around it directly.
      const at::Tensor out = guarded(at::empty({2, side, side, 35}).permute({0, 3, 1, 2}));
      const Convolution work{.window = {dims(images.sizes()),
                                        dims(images.strides()),
                                        dims(out.sizes()),
                                        dims(out.strides()),
                                        {3, 3},
                                        {1, 1},
                                        {dilation, dilation},
                                        {dilation, dilation}},
                             .weight_strides = dims(weight.strides()),
                             .encoding = encoding};
      for (const Target target : is_valid(panels_of(work), encoding) ? targets() : std::vector<Target>()) {
        const Call call(make_kernel(work, target), {guarded(images), weight, {}, {}, {}}, {out});
        call.run();
        methods.emplace(call.kernel().name());
        const at::Tensor expected =
            at::conv2d(images, rounded(weight, panels_of(work), {encoding}), {}, 1, dilation, dilation);
        EXPECT_TRUE(close(out[0], expected[0]) && close(out[1], expected[1], 1e-4))
            << name(encoding.format) << ", " << describe(target);
      }
    }
  }
  EXPECT_EQ(methods, (std::set<std::string>{"convolution", "convolution_in_parts", "winograd"}));
}

TEST(Formats, AColumnOfZerosStaysSoAndOneWithInfinityBecomesNan) {
  const at::Tensor weight = at::randn({5, 64});
  weight[1].zero_();
  weight[3][7] = INFINITY;
  for (const Format format : {Format::Int8, Format::Int4}) {
    const at::Tensor back = rounded(weight, PanelLayout::of_matrix(64, 5, 1, 64), {{format}});
    EXPECT_TRUE(back[1].eq(0).all().item<bool>());
    EXPECT_TRUE(back.isnan().any(1).equal(weight.isinf().any(1)));
  }
}

at::Tensor converted(const at::Tensor& from, Element in, at::ScalarType dtype, Element out, Target target) {
  const at::Tensor to = guarded(at::empty_like(from, dtype));
  const Elementwise work{{from.numel()}, {{in, {1}}}, {{out, {1}}}, {{{Instruction::Kind::Load}}, {0}}};
  Call(make_kernel(work, target), {guarded(from)}, {to}).run();
  return to;
}

TEST(Formats, PointwiseStepsConvertHalvesAsAtenDoes) {
  for (const auto& [dtype, element] : {std::pair(at::kBFloat16, Element::BFloat16), {at::kHalf, Element::Float16}}) {
    const at::Tensor all = at::arange(-32768, 32767, at::kShort).view(dtype), floats = all.to(at::kFloat);
    const at::Tensor ties = floats.slice(0, 1) / 2 + floats.slice(0, 0, -1) / 2;
    const at::Tensor tries = at::cat({floats, ties, ties * 1.000001, ties * 0.999999, floats * 1.0004});
    for (const Target target : targets()) {
      EXPECT_TRUE(close(converted(all, element, at::kFloat, Element::Float, target), floats, 0)) << describe(target);
      EXPECT_TRUE(close(converted(tries, Element::Float, dtype, element, target), tries.to(dtype), 0))
          << describe(target);
    }
  }
}

}  // namespace
}  // namespace stillrun::kernels::testing
