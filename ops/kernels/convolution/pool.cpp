#include "ops/kernels/convolution/pool.h"

#include "ops/kernels/convolution/window_geometry.h"
#include "ops/kernels/parallel.h"

namespace stillrun::kernels {
namespace {

class PoolKernel final : public Kernel {
 public:
  PoolKernel(const Pool& work, Target target) : geometry_(work.window) {
    const PoolLoops& loops = loops_for<PoolLoops>(target.isa);
    loop_ = loops.by_kind[static_cast<int>(work.kind)];
    const int64_t pixels = geometry_.out_pixels();
    const int64_t loads_per_pixel = geometry_.taps() * ceil_div(geometry_.out_channels, loops.lanes);
    tasks_ = task_count(target, pixels, static_cast<double>(pixels) * static_cast<double>(loads_per_pixel));
  }

  std::string_view name() const override { return "pool"; }

  void run(const Operands& operands) const override {
    const Geometry& g = geometry_;
    const auto* images = static_cast<const float*>(operands.inputs[0]);
    auto* out = static_cast<float*>(operands.outputs[0]);
    for_each_task(tasks_, g.out_pixels(), [&](int /*task*/, int64_t begin, int64_t end) {
      for (int64_t row = begin / g.out_width; row * g.out_width < end; ++row) {
        const int64_t image = row / g.out_height, y = row % g.out_height, first = row * g.out_width;
        const Range x{greater(begin - first, 0), lesser(end - first, g.out_width)};
        loop_({.image = images + image * g.in_image_stride,
               .layout = &g.in,
               .y_axis = &g.y,
               .x_axis = &g.x,
               .y = y,
               .x = x,
               .out = out + g.out.offset(image, y, x.begin),
               .out_step = g.out.x});
      }
    });
  }

 private:
  Geometry geometry_;
  void (*loop_)(const PoolRow&);
  int tasks_;
};

}  // namespace

KernelPtr make_kernel(const Pool& work, Target target) {
  return std::make_unique<PoolKernel>(work, target);
}

}  // namespace stillrun::kernels
