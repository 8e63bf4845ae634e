#include <limits>
#include <random>

#include "ops/kernels/convolution/methods.h"
#include "ops/kernels/convolution/pool.h"
#include "tests/ops/kernels/harness.h"

namespace stillrun::kernels::testing {
namespace {

using Pair = Window::Pair;

constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

enum class Layout : uint8_t { ChannelsLast, Planar, SlicedChannels, Scattered };
enum class Addend : uint8_t { None, Separate, Broadcast, Output };

constexpr std::array kLayouts{Layout::ChannelsLast, Layout::Planar, Layout::SlicedChannels, Layout::Scattered};

at::Tensor random_images(int64_t n, int64_t c, int64_t h, int64_t w, Layout layout) {
  switch (layout) {
    case Layout::ChannelsLast:
      return guarded(at::randn({n, h, w, c}).permute({0, 3, 1, 2}));
    case Layout::Planar:
      return guarded(at::randn({n, c, h, w}));
    case Layout::SlicedChannels:
      return guarded(at::randn({n, h + 1, w + 2, c + 3})
                         .permute({0, 3, 1, 2})
                         .as_strided({n, c, h, w}, {(h + 1) * (w + 2) * (c + 3), 1, (w + 2) * (c + 3), c + 3}));
    case Layout::Scattered:
      return guarded(at::randn({w, c, n, h, 2}).select(4, 0).permute({2, 1, 3, 0}));
  }
  return {};
}

/// An output with gaps between its pixels, rows and images, in which a stray store shows.
class Output {
 public:
  Output(at::IntArrayRef sizes, bool gaps)
      : whole_(guarded(at::full({sizes[0], sizes[2] + gaps, sizes[3] + gaps, sizes[1] + gaps}, kUntouched))),
        view_(whole_.permute({0, 3, 1, 2}).narrow(1, 0, sizes[1]).narrow(2, 0, sizes[2]).narrow(3, 0, sizes[3])) {}

  const at::Tensor& view() const { return view_; }
  bool gaps_intact() const { return whole_.eq(kUntouched).sum().item<int64_t>() == whole_.numel() - view_.numel(); }

 private:
  static constexpr float kUntouched = -12345;

  at::Tensor whole_, view_;
};

Window window_over(const at::Tensor& in, const at::Tensor& out, Pair size, Pair stride, Pair dilation, Pair padding) {
  return {dims(in.sizes()), dims(in.strides()), dims(out.sizes()), dims(out.strides()), size, stride, dilation,
          padding};
}

struct Case {
  int64_t batch = 1, inputs = 1, outputs = 1;
  Pair image{1, 1}, size{1, 1}, stride{1, 1}, dilation{1, 1}, padding{0, 0};
  Pair padding_after = padding;
  int64_t groups = 1;
  Layout layout = Layout::ChannelsLast;
  bool gaps = false;
  bool affine = true;
  Addend addend = Addend::None;
  std::string_view activation;
  bool transposed = false;
  int winograd_tile = 0;  ///< Overrides the rule on sizes.
  std::function<void(at::Tensor& images, at::Tensor& weight)> edit;
};

/// Runs a convolution on every target and compares it with ATen's in float64.
void expect_convolution(const Case& c, std::string_view kernel_name) {
  SCOPED_TRACE(c10::str("batch ", c.batch, ", channels ", c.inputs, " -> ", c.outputs, ", groups ", c.groups,
                        ", image ", at::IntArrayRef(c.image), ", size ", at::IntArrayRef(c.size), ", stride ",
                        at::IntArrayRef(c.stride), ", dilation ", at::IntArrayRef(c.dilation), ", padding ",
                        at::IntArrayRef(c.padding), at::IntArrayRef(c.padding_after), ", layout ",
                        static_cast<int>(c.layout), ", addend ", static_cast<int>(c.addend), ", ", c.activation));
  at::Tensor images = random_images(c.batch, c.inputs, c.image[0], c.image[1], c.layout);
  at::Tensor weight = random_images(c.outputs, c.inputs / c.groups, c.size[0], c.size[1],
                                    c.layout == Layout::Scattered ? Layout::ChannelsLast : Layout::Planar);
  weight.div_(std::sqrt(weight[0].numel()));
  if (c.edit) {
    c.edit(images, weight);
  }
  const at::Tensor padded =
      at::constant_pad_nd(images.to(at::kDouble), {c.padding[1], c.padding_after[1], c.padding[0], c.padding_after[0]});
  at::Tensor expected = at::conv2d(padded, weight.to(at::kDouble), {}, c.stride, Pair{0, 0}, c.dilation, c.groups);

  if (c.transposed) {
    expected = at::conv_transpose2d(images.to(at::kDouble), weight.to(at::kDouble).transpose(0, 1), {}, c.stride,
                                    c.padding, Pair{0, 0}, 1, c.dilation);
  }

  Epilogue epilogue;
  at::Tensor scale, bias, addend;
  if (c.affine) {
    epilogue = {.alpha = 0.75};
    scale = guarded(at::randn({c.outputs}));
    bias = guarded(at::randn({c.outputs}));
    expected = expected * epilogue.alpha * scale.view({-1, 1, 1}) + bias.view({-1, 1, 1});
  }
  if (c.addend != Addend::None) {
    epilogue.has_addend = true;
    epilogue.beta = -0.5;
    const int64_t rows = c.addend == Addend::Broadcast ? 1 : expected.size(2);
    addend = random_images(c.batch, c.outputs, rows, expected.size(3), Layout::SlicedChannels).expand_as(expected);
    expected = expected + addend * epilogue.beta;
  }
  if (!c.activation.empty()) {
    epilogue.activation.op = &elementwise_op(c.activation);
    expected = c.activation == "relu" ? expected.relu() : expected.tanh();
  }

  for (const Target target : targets()) {
    SCOPED_TRACE(describe(target));
    const Output out(expected.sizes(), c.gaps);
    const at::Tensor passed_addend = c.addend == Addend::Output ? out.view().copy_(addend) : addend;
    if (epilogue.has_addend) {
      epilogue.addend_strides = dims(passed_addend.strides());
    }
    const Convolution work{window_over(images, out.view(), c.size, c.stride, c.dilation, c.padding), c.groups,
                           dims(weight.strides()), epilogue, c.transposed};
    const Call call(
        c.winograd_tile != 0 ? make_winograd_convolution(work, c.winograd_tile, target) : make_kernel(work, target),
        {images, weight, scale, bias, passed_addend}, {out.view()});
    ASSERT_TRUE(call.kernel().name().starts_with(kernel_name)) << call.kernel().name();
    call.run();
    // tanh caps the largest output at 1, but not the sums whose errors it passes on.
    ASSERT_TRUE(close(out.view(), expected.to(at::kFloat), c.activation == "tanh" ? 5e-5 : 1e-5));
    ASSERT_TRUE(out.gaps_intact());
  }
}

class Dice {
 public:
  Dice() { at::manual_seed(0); }

  int64_t between(int64_t least, int64_t most) { return least + static_cast<int64_t>(bits_() % (most - least + 1)); }
  Pair pair(int64_t least, int64_t most) { return {between(least, most), between(least, most)}; }

  /// Fills in the batch, the padding, an image that is large enough, the layouts and the epilogue.
  Case complete(Case c) {
    c.batch = between(1, 3);
    c.padding = between(0, 3) == 0 ? Pair{0, 0} : pair(0, 4);
    c.padding_after = between(0, 1) == 0 ? c.padding : pair(0, 4);
    for (int axis = 0; axis < 2; ++axis) {
      const int64_t reach = (c.size[axis] - 1) * c.dilation[axis] + 1;
      c.image[axis] = std::max<int64_t>(1, reach - c.padding[axis] - c.padding_after[axis]) + between(0, axis ? 36 : 9);
    }
    c.layout = kLayouts[between(0, 3)];
    c.gaps = between(0, 1) == 1;
    c.affine = between(0, 1) == 1;
    c.addend = static_cast<Addend>(between(0, 3));
    c.activation = std::array{"", "relu", "tanh"}[between(0, 2)];
    return c;
  }

 private:
  std::mt19937 bits_;
};

TEST(Convolution, MatchesAtenForAnyWindowGroupsAndLayout) {
  Dice dice;
  for (int i = 0; i < 250; ++i) {
    const int64_t groups = dice.between(0, 1) == 0 ? 1 : dice.between(2, 4);
    const Case c = dice.complete({.inputs = groups * dice.between(1, 19),
                                  .outputs = groups * dice.between(2, 37),
                                  .size = dice.pair(1, 4),
                                  .stride = dice.pair(1, 3),
                                  .dilation = dice.pair(1, 3),
                                  .groups = groups});
    if (c.size != Pair{3, 3} || c.stride != Pair{1, 1} || c.dilation != Pair{1, 1}) {
      expect_convolution(c, "convolution");
    }
  }
}

TEST(Convolution, CutsLongRowsTallImagesAndLargeBatchesIntoBands) {
  for (const Layout layout : kLayouts) {
    for (const auto& [batch, height, width] : {std::array{1, 1, 1501}, {2, 47, 23}, {41, 5, 6}}) {
      expect_convolution({.batch = batch,
                          .inputs = 67,
                          .outputs = 9,
                          .image = {height, width},
                          .size = {2, 3},
                          .padding = {1, 1},
                          .layout = layout,
                          .addend = Addend::Output},
                         "convolution");
    }
  }
}

TEST(Convolution, StreamsLargeWeightsInBlocksOfColumns) {
  for (const int64_t groups : {1, 2}) {
    expect_convolution({.inputs = 262, .outputs = 302, .image = {5, 7}, .groups = groups, .addend = Addend::Output},
                       "convolution");
  }
}

TEST(Convolution, TakesDeepFiltersInSeveralPasses) {
  expect_convolution({.batch = 2,
                      .inputs = 2 * 1103,
                      .outputs = 2 * 70,
                      .image = {9, 7},
                      .size = {3, 3},
                      .stride = {2, 2},
                      .groups = 2,
                      .addend = Addend::Output,
                      .activation = "relu"},
                     "convolution");
}

TEST(Convolution, HandlesDilationsFarWiderThanABand) {
  for (const int64_t groups : {1, 6}) {
    for (const Pair dilation : {Pair{40, 1}, Pair{1, 40}, Pair{40, 40}}) {
      expect_convolution({.batch = 2,
                          .inputs = 6,
                          .outputs = 6,
                          .image = {45, 47},
                          .size = {3, 3},
                          .stride = {1, 1},
                          .dilation = dilation,
                          .padding = {dilation[0] / 2, dilation[1] / 2},
                          .groups = groups,
                          .layout = Layout::Planar},
                         groups == 1 ? "convolution" : "depthwise");
    }
  }
}

TEST(Convolution, LeavesOutTapsThatMeetOnlyPadding) {
  for (const Layout layout : kLayouts) {
    for (const int64_t padding : {7, 12}) {
      expect_convolution({.batch = 2,
                          .inputs = 18,
                          .outputs = 74,
                          .image = {11, 10},
                          .size = {3, 3},
                          .dilation = {7, 7},
                          .padding = {padding, padding},
                          .groups = 2,
                          .layout = layout,
                          .gaps = true,
                          .addend = Addend::Output},
                         "convolution_in_parts");
    }
  }
}

TEST(Convolution, TransposedMatchesAtenForAnyWindowAndLayout) {
  Dice dice;
  for (int i = 0; i < 100; ++i) {
    Case c = dice.complete({.inputs = dice.between(1, 19),
                            .outputs = dice.between(1, 37),
                            .size = dice.pair(1, 4),
                            .stride = dice.pair(1, 4),
                            .dilation = dice.pair(1, 3),
                            .transposed = true});
    c.image = {c.image[0] + 2 * c.padding[0], c.image[1] + 2 * c.padding[1]};
    expect_convolution(c, "convolution_in_parts");
  }
}

size_t scratch_for(int64_t batch, int64_t side, int64_t size, int64_t dilation) {
  const Dims sizes{batch, 32, side, side}, strides{32 * side * side, 1, 32 * side, 32};
  const int64_t padding = size / 2 * dilation;
  const Window window{sizes, strides, sizes, strides, {size, size}, {1, 1}, {dilation, dilation}, {padding, padding}};
  return make_kernel(Convolution{.window = window, .weight_strides = {32 * size * size, size * size, size, 1}}, {})
      ->scratch_bytes();
}

TEST(Convolution, ScratchDoesNotGrowWithTheImageTheBatchOrTheDilation) {
  EXPECT_EQ(scratch_for(8, 64, 1, 1), 0);
  EXPECT_LT(scratch_for(100, 4000, 3, 1), 1 << 20);
  EXPECT_LT(scratch_for(100, 4000, 5, 1), 1 << 20);
  EXPECT_LT(scratch_for(1, 16, 3, 5000), 1 << 20);
}

TEST(Depthwise, MatchesAtenForAnyWindowAndLayout) {
  Dice dice;
  for (int i = 0; i < 120; ++i) {
    const int64_t channels = dice.between(1, 41);
    expect_convolution(dice.complete({.inputs = channels,
                                      .outputs = channels,
                                      .size = dice.pair(1, 6),
                                      .stride = dice.pair(1, 3),
                                      .dilation = dice.pair(1, 3),
                                      .groups = channels}),
                       "depthwise");
  }
}

TEST(Depthwise, MatchesAtenForTheUsualWidthsAndStrides) {
  Dice dice;
  for (const auto& [width, stride] : {Pair{3, 1}, {3, 2}, {5, 1}, {5, 2}, {7, 1}}) {
    for (int i = 0; i < 20; ++i) {
      const int64_t channels = dice.between(1, 150);
      expect_convolution(dice.complete({.inputs = channels,
                                        .outputs = channels,
                                        .size = {dice.between(1, width), width},
                                        .stride = {stride, stride},
                                        .groups = channels}),
                         "depthwise");
    }
  }
}

TEST(Depthwise, SharesALongRowAmongBandsAndThreads) {
  for (const Layout layout : kLayouts) {
    expect_convolution({.inputs = 70,
                        .outputs = 70,
                        .image = {1, 5003},
                        .size = {1, 5},
                        .padding = {0, 2},
                        .groups = 70,
                        .layout = layout,
                        .addend = Addend::Output},
                       "depthwise");
  }
}

TEST(Winograd, MatchesAtenForAnyChannelsPaddingAndLayout) {
  Dice dice;
  for (int i = 0; i < 80; ++i) {
    const int64_t inputs = i % 4 < 2 ? 16 * dice.between(1, 3) : dice.between(1, 50);
    expect_convolution(
        dice.complete({.inputs = inputs, .outputs = dice.between(1, 150), .size = {3, 3}, .winograd_tile = 2 << i % 2}),
        "winograd");
  }
}

TEST(Winograd, IsChosenOnlyWhereItSavesWork) {
  const auto layer = [](int64_t inputs, int64_t outputs, int64_t side) {
    return Case{.inputs = inputs, .outputs = outputs, .image = {side, side}, .size = {3, 3}, .padding = {1, 1}};
  };
  expect_convolution(layer(64, 48, 30), "winograd");
  expect_convolution(layer(3, 48, 30), "convolution");
  expect_convolution(layer(128, 128, 2), "convolution");
}

TEST(Winograd, StaysAccurateOverManyChannelsWithALargeMean) {
  for (const int tile : {2, 4}) {
    expect_convolution({.inputs = 512,
                        .outputs = 40,
                        .image = {14, 14},
                        .size = {3, 3},
                        .affine = false,
                        .winograd_tile = tile,
                        .edit = [](at::Tensor& images, at::Tensor&) { images.add_(10); }},
                       "winograd");
  }
}

void spoil_images(at::Tensor& images, at::Tensor& /*weight*/) {
  images[0][3][0][0] = kInf;
  images[0][1][6][7] = kNan;
  images[1][0][9][5] = -kInf;
  images[1][2][10][6] = kInf;
}

TEST(Winograd, KeepsNanAndInfinityWhereTheDirectMethodHasThem) {
  const auto spoil_weight = [](at::Tensor&, at::Tensor& weight) { weight[66][2][0][1] = kInf; };
  for (const int tile : {2, 4}) {
    for (const Layout layout : kLayouts) {
      Case c{.batch = 2,
             .inputs = 16,
             .outputs = 70,
             .image = {13, 14},
             .size = {3, 3},
             .padding = {1, 1},
             .layout = layout,
             .addend = Addend::Output,
             .winograd_tile = tile,
             .edit = spoil_images};
      expect_convolution(c, "winograd");
      c.edit = spoil_weight;
      expect_convolution(c, "winograd");
    }
  }
}

TEST(Winograd, DoesNotOverflowWhereTheDirectMethodIsFinite) {
  const auto nearly_overflow = [](at::Tensor& images, at::Tensor& weight) {
    images.sign_().mul_(3e38);
    weight.mul_(1e-3);
  };
  for (const int tile : {2, 4}) {
    expect_convolution(
        {.inputs = 8, .outputs = 8, .image = {9, 9}, .size = {3, 3}, .winograd_tile = tile, .edit = nearly_overflow},
        "winograd");
  }
}

TEST(Depthwise, KeepsNanAndInfinityWithinTheirWindows) {
  expect_convolution({.batch = 2,
                      .inputs = 11,
                      .outputs = 11,
                      .image = {13, 14},
                      .size = {3, 3},
                      .padding = {1, 1},
                      .groups = 11,
                      .edit = spoil_images},
                     "depthwise");
}

void expect_pool(Pool::Kind kind, const at::Tensor& images, const at::Tensor& expected, Pair size, Pair stride,
                 Pair dilation, Pair padding) {
  SCOPED_TRACE(c10::str("kind ", static_cast<int>(kind), ", images ", images.sizes(), ", size ", at::IntArrayRef(size),
                        ", stride ", at::IntArrayRef(stride), ", padding ", at::IntArrayRef(padding)));
  for (const Target target : targets()) {
    SCOPED_TRACE(describe(target));
    const Output out(expected.sizes(), /*gaps=*/target.threads > 1);
    const Call call(make_kernel(Pool{kind, window_over(images, out.view(), size, stride, dilation, padding)}, target),
                    {images}, {out.view()});
    ASSERT_EQ(call.kernel().name(), "pool");
    call.run();
    ASSERT_TRUE(close(out.view(), expected, kind == Pool::Kind::Max ? 0 : 1e-6));
    ASSERT_TRUE(out.gaps_intact());
    if (kind == Pool::Kind::Max) {
      ASSERT_TRUE(out.view().signbit().eq(expected.signbit()).logical_or(expected.isnan()).all().item<bool>());
    }
  }
}

TEST(Pool, MatchesAtenForAnyWindow) {
  Dice dice;
  for (int i = 0; i < 60; ++i) {
    const Pair size = dice.pair(1, 5), stride = dice.pair(1, 3), dilation = dice.pair(1, 2), ones{1, 1};
    const Pair padding{dice.between(0, size[0] / 2), dice.between(0, size[1] / 2)};
    const bool ceil = dice.between(0, 1) == 1;
    const at::Tensor x = random_images(dice.between(1, 3), dice.between(1, 90), dice.between(9, 30),
                                       dice.between(9, 30), i % 2 == 0 ? Layout::ChannelsLast : Layout::SlicedChannels);
    expect_pool(Pool::Kind::Max, x, at::max_pool2d(x, size, stride, padding, dilation, ceil), size, stride, dilation,
                padding);
    expect_pool(Pool::Kind::Mean, x, at::avg_pool2d(x, size, stride, padding, ceil, false), size, stride, ones,
                padding);
    expect_pool(Pool::Kind::PaddedMean, x, at::avg_pool2d(x, size, stride, padding, false, true), size, stride, ones,
                padding);
  }
}

TEST(Pool, MaxKeepsNanInfinityAndTheSignOfZero) {
  const at::Tensor values = at::tensor({0.0F, -0.0F, -0.0F, 0.0F, -kInf, -kInf, -1.0F, -kInf, kInf, kNan});
  const at::Tensor x =
      guarded(values.index({at::randint(values.numel(), {2, 12, 13, 37}, at::kLong)}).permute({0, 3, 1, 2}));
  const Pair size{2, 2}, ones{1, 1};
  expect_pool(Pool::Kind::Max, x, at::max_pool2d(x, size, ones, ones), size, ones, ones, ones);
}

TEST(Pool, MeanOfAWholeLargeImageIsAccurate) {
  const at::Tensor x = random_images(1, 19, 300, 301, Layout::ChannelsLast).add_(5);
  const Pair size{300, 301}, ones{1, 1};
  expect_pool(Pool::Kind::Mean, x, x.to(at::kDouble).mean({2, 3}, true).to(at::kFloat), size, ones, ones, {0, 0});
}

}  // namespace
}  // namespace stillrun::kernels::testing
