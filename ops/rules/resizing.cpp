// `interpolate`, one axis at a time. ATen's own functions place the taps, so that they round as eager's do.

#include "ops/rules/resizing.h"

#include <ATen/native/UpSample.h>

#include "ops/aten/dry_run.h"
#include "ops/lowering/registry.h"
#include "ops/steps/resampling.h"

namespace stillrun::ops {
namespace {

using kernels::Taps;
namespace native = at::native;

/// How one axis is resized.
struct Scaling {
  int64_t in = 0, out = 0;
  std::optional<double> factor;
  bool aligns_corners = false;

  float ratio() const { return native::area_pixel_compute_scale<float>(in, out, aligns_corners, factor); }
};

/// Adds the taps of one output.
using Filter = void (*)(const Scaling& scaling, int64_t output, Taps& taps);

void nearest(const Scaling& scaling, int64_t output, Taps& taps) {
  const int64_t source = native::nearest_idx(output, scaling.in, scaling.out, scaling.factor);
  require(source == native::nearest_neighbor_compute_source_index(scaling.ratio(), output, scaling.in),
          "at this scale_factor, eager's answer depends on the layout");
  taps.add(source, 1);
}

void nearest_exact(const Scaling& scaling, int64_t output, Taps& taps) {
  taps.add(native::nearest_exact_idx(output, scaling.in, scaling.out, scaling.factor), 1);
}

void linear(const Scaling& scaling, int64_t output, Taps& taps) {
  std::array<int64_t, 2> sources{};
  std::array<float, 2> weights{};
  native::compute_source_index_and_lambda(sources[0], sources[1], weights[0], weights[1], scaling.ratio(), output,
                                          scaling.in, scaling.out, scaling.aligns_corners);
  taps.add(sources[0], weights[0]);
  taps.add(sources[1], weights[1]);
}

void cubic(const Scaling& scaling, int64_t output, Taps& taps) {
  const float place =
      native::area_pixel_compute_source_index(scaling.ratio(), output, scaling.aligns_corners, /*cubic=*/true);
  int64_t source = 0;
  float fraction = 0;
  native::guard_index_and_lambda(place, scaling.in, source, fraction);
  std::array<float, 4> weights{};
  native::get_cubic_upsample_coefficients(weights.data(), fraction);
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    taps.add(std::clamp<int64_t>(source + i - 1, 0, scaling.in - 1), weights[i]);
  }
}

void area(const Scaling& scaling, int64_t output, Taps& taps) {
  const int64_t begin = output * scaling.in / scaling.out, end = ((output + 1) * scaling.in - 1) / scaling.out + 1;
  for (int64_t source = begin; source < end; ++source) {
    taps.add(source, 1 / static_cast<float>(end - begin));
  }
}

/// The axis along which vectors run. A few channels, as an image or a map of classes has, would leave them half empty.
int64_t inner_axis(const TensorView& x, int64_t resized) {
  const bool channels_serve = x.rank() == 3 || x.shape[1] >= 32 || x.shape[1] % 8 == 0;
  return channels_serve ? 1 : x.rank() - (resized == x.rank() - 1 ? 2 : 1);
}

TensorView resize(Builder& builder, TensorView x, Filter filter, c10::function_ref<Scaling(int64_t axis)> scaling_of) {
  for (int64_t axis = x.rank() - 1; axis >= 2; --axis) {
    const Scaling scaling = scaling_of(axis);
    Taps taps;
    for (int64_t output = 0; output < scaling.out; ++output) {
      filter(scaling, output, taps);
      taps.end_output();
    }
    const int64_t inner = inner_axis(x, axis);
    x = builder.unit_along(x, inner);
    Dims order = identity_order(x.rank());
    std::rotate(order.begin() + inner, order.begin() + inner + 1, order.end());
    const TensorView out = builder.trace.allocate(dense_spec(x.dtype, x.narrow(axis, 0, scaling.out).shape, order));
    builder.emit(Resampling(axis, inner, std::move(taps)), {x}, out);
    x = out;
  }
  return x;
}

template <Filter kFilter>
void upsample(Call& call) {
  const TensorView x = call.floats(call[0]);
  const TensorSpec eager = dry_run_layout(call);
  require(eager.shape != x.shape, "the size stays the same");
  const auto scaling_of = [&](int64_t axis) {
    // One overload ends with a list of the factors, and the other with a factor for each axis.
    const c10::IValue& last = call.arguments.back();
    const c10::IValue& factor = !call.has("scale_factors") ? call.arguments.end()[axis - x.rank()]
                                : last.isList()            ? last.toListRef()[axis - 2]
                                                           : last;
    return Scaling{x.shape[axis], eager.shape[axis], factor.toOptional<double>(),
                   call.has("align_corners") && call["align_corners"].toBool()};
  };
  call.give(resize(call.builder, x, kFilter, scaling_of), eager);
}

}  // namespace

TensorView emit_adaptive_mean(Builder& builder, const TensorView& x, const Shape& shape) {
  return resize(builder, x, area, [&](int64_t axis) { return Scaling{x.shape[axis], shape[axis]}; });
}

void add_resizing_rules(Registry& registry) {
  registry.add({"upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d"}, {Tier::Kernel, upsample<nearest>});
  registry.add({"_upsample_nearest_exact1d", "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"},
               {Tier::Kernel, upsample<nearest_exact>});
  registry.add({"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}, {Tier::Kernel, upsample<linear>});
  registry.add({"upsample_bicubic2d"}, {Tier::Kernel, upsample<cubic>});
}

}  // namespace stillrun::ops
