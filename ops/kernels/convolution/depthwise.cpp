#include <algorithm>

#include "ops/kernels/convolution/methods.h"
#include "ops/kernels/convolution/window_bands.h"
#include "ops/kernels/parallel.h"

// A tile finds its pixels through a table of pointers. Padding points to a pixel of zeros that follows the packed
// weights, so a channels-last image is read where it lies, and its edges need no loop of their own.
namespace stillrun::kernels {
namespace {

const DepthwiseLoop& choose_loop(const DepthwiseLoops& loops, const WindowAxis& x) {
  for (const DepthwiseLoop& loop : loops.whole_rows) {
    if (x.dilation == 1 && x.size == loop.taps && x.stride == loop.stride) {
      return loop;
    }
  }
  return loops.single_taps;
}

class DepthwiseConvolution final : public Kernel {
 public:
  DepthwiseConvolution(const Convolution& work, Target target)
      : geometry_(work.window),
        filters_(work),
        lanes_(loops_for<DepthwiseLoops>(target.isa).lanes),
        loop_(choose_loop(loops_for<DepthwiseLoops>(target.isa), geometry_.x)),
        finish_(make_finish(work.epilogue, target.isa)),
        addend_(addend_strides(work.epilogue)),
        bands_(geometry_, !geometry_.channels_last(), target),
        pixel_floats_(round_up(geometry_.out_channels, kLineFloats)),
        row_runs_(geometry_.x.size / loop_.taps),
        // A larger image has left L2 by the time its producer ends.
        prefetches_(geometry_.channels_last() && loop_.taps > 1 &&
                    geometry_.in.channels * geometry_.in.height * geometry_.in.width > target.caches.l2) {
    const int64_t table_bytes = geometry_.y.size * row_runs_ * loop_.span * static_cast<int64_t>(sizeof(float*));
    task_floats_ = bands_.scratch_floats() + pixel_floats_ + round_up(table_bytes / sizeof(float), kLineFloats);
    const int64_t pixels = geometry_.out_pixels();
    // A vector takes about a cycle for each tap, and four for each vector of input that it is the first to read.
    const int64_t cycles_per_pixel =
        (filters_.taps() + 4 * geometry_.y.stride * geometry_.x.stride) * pixel_floats_ / lanes_;
    tasks_ = task_count(target, pixels, static_cast<double>(pixels) * static_cast<double>(cycles_per_pixel));
  }

  std::string_view name() const override { return "depthwise"; }

  size_t scratch_bytes() const override { return tasks_ * task_floats_ * sizeof(float); }

  std::optional<Packing> packing() const override {
    return filters_.packing(Filters::Form::Depthwise, lanes_, weight_floats() + pixel_floats_);
  }

  void derive(const float* source, float* packed) const override {
    std::fill_n(packed, weight_floats() + pixel_floats_, 0.0F);
    for (int64_t channel = 0; channel < filters_.groups; ++channel) {
      const int64_t lane = channel % lanes_;
      for (int64_t tap = 0; tap < filters_.taps(); ++tap) {
        packed[(channel - lane) * filters_.taps() + tap * lanes_ + lane] =
            source[channel * filters_.output_stride + filters_.tap_offset(tap)];
      }
    }
  }

  void run(const Operands& operands) const override {
    const EpilogueOperands call(operands);
    for_each_task(tasks_, geometry_.out_pixels(), [&](int task, int64_t begin, int64_t end) {
      float* staging = call.scratch + task * task_floats_;
      float* spare = staging + bands_.scratch_floats();
      const Scratch scratch{spare, reinterpret_cast<const float**>(spare + pixel_floats_)};
      bands_.for_each({begin, end}, [&](const Band& band) {
        const BandInput input = bands_.input(band, call.left, staging);
        for (int64_t image = 0; image < band.images; ++image) {
          for (int64_t y = 0; y < band.rows; ++y) {
            const Band row{.image = band.image + image, .y = band.y + y, .x = band.x, .columns = band.columns};
            convolve_row(call, row, {input.data, input.offset + bands_.window_strides().offset(image, y, 0)}, scratch);
          }
        }
      });
    });
  }

 private:
  struct Scratch {
    float* spare_pixel;  ///< Receives the outputs of a tile that lie beyond the row.
    const float** table;
  };

  int64_t weight_floats() const { return filters_.taps() * pixel_floats_; }

  void convolve_row(const EpilogueOperands& call, const Band& row, BandInput input, const Scratch& scratch) const {
    const Geometry& g = geometry_;
    const Range y_taps = taps_inside(g.y, row.y);
    const float* zeros = call.right + weight_floats();
    DepthwiseTiles tiles{.channels = g.out_channels,
                         .runs = (y_taps.end - y_taps.begin) * row_runs_,
                         .pixels = scratch.table,
                         .weights = call.right + lesser(y_taps.begin, g.y.size) * g.x.size * lanes_,
                         .weight_stride = filters_.taps() * lanes_,
                         .finish = &finish_,
                         .scale = call.scale,
                         .bias = call.bias,
                         .in_step = kDepthwisePixels * bands_.window_strides().x,
                         .out_step = kDepthwisePixels * g.out.x,
                         .addend_step = kDepthwisePixels * addend_.x,
                         .prefetches = prefetches_};
    const int64_t end = row.x + row.columns;
    for (int64_t x = row.x; x < end; x += tiles.count * kDepthwisePixels) {
      const int64_t outputs = lesser(kDepthwisePixels, end - x);
      fill_table(input, y_taps, x, outputs, zeros, scratch.table);
      for (int64_t i = 0; i < kDepthwisePixels; ++i) {
        tiles.out[i] = i < outputs ? call.out + g.out.offset(row.image, row.y, x + i) : scratch.spare_pixel;
        if (call.addend != nullptr) {
          tiles.addend[i] = i < outputs ? call.addend + addend_.offset(row.image, row.y, x + i) : zeros;
        }
      }
      tiles.count = greater(1, unpadded_outputs(x, end) / kDepthwisePixels);
      loop_.run(tiles);
      input.offset += tiles.count * tiles.in_step;
    }
  }

  /// How many outputs from `x` on touch no padding at the sides. Their tiles can share a table.
  int64_t unpadded_outputs(int64_t x, int64_t end) const {
    const WindowAxis& axis = geometry_.x;
    const int64_t first = first_tap(axis, x), room = axis.extent - first - (axis.size - 1) * axis.dilation;
    return first < 0 ? 0 : lesser(end - x, ceil_div(room, axis.stride));
  }

  /// Lists the pixels under the tile that starts at `x`, whose first window is at `input`.
  void fill_table(BandInput input, Range y_taps, int64_t x, int64_t outputs, const float* zeros,
                  const float** table) const {
    const WindowAxis& axis = geometry_.x;
    const PixelStrides& taps = bands_.tap_strides();
    // The pixels of a run are a stride apart if it has a single tap, and adjacent otherwise.
    const int64_t gap = loop_.taps == 1 ? axis.stride : 1;
    const int64_t step = loop_.taps == 1 ? bands_.window_strides().x : taps.x;
    const int64_t span = loop_.span, needed = (outputs - 1) * loop_.stride + loop_.taps, width = axis.extent;
    for (int64_t y = y_taps.begin; y < y_taps.end; ++y) {
      for (int64_t run = 0; run < row_runs_; ++run) {
        int64_t column = first_tap(axis, x) + run * axis.dilation, offset = input.offset + taps.offset(0, y, run);
        for (int64_t i = 0; i < span; ++i, column += gap, offset += step) {
          *table++ = i < needed && column >= 0 && column < width ? input.data + offset : zeros;
        }
      }
    }
  }

  Geometry geometry_;
  Filters filters_;
  int lanes_;
  const DepthwiseLoop& loop_;
  Finish finish_;
  PixelStrides addend_;
  Bands bands_;
  int64_t pixel_floats_;
  int64_t row_runs_;  ///< The runs in one row of the window.
  bool prefetches_;
  int64_t task_floats_;
  int tasks_;
};

}  // namespace

KernelPtr make_depthwise_convolution(const Convolution& work, Target target) {
  return std::make_unique<DepthwiseConvolution>(work, target);
}

}  // namespace stillrun::kernels
