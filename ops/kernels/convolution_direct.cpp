#include "ops/kernels/convolution.h"
#include "ops/kernels/convolution_schedule.h"
#include "ops/kernels/window_bands.h"

namespace stillrun::kernels {
namespace {

// Weights up to this size stay in L2 while each strip passes over all of them. Larger ones are taken one tile's
// width at a time, and the next are fetched meanwhile.
constexpr int64_t kResidentFloats = 16 * 1024;

/// Visits the pixels of a band in row-major order.
struct Cursor {
  int64_t image = 0, y = 0, x = 0;

  int64_t offset(const PixelStrides& strides) const { return strides.offset(image, y, x); }

  void advance(const Band& band) {
    if (++x == band.columns) {
      x = 0;
      if (++y == band.rows) {
        y = 0;
        ++image;
      }
    }
  }
};

/// The depth of the product. Taps that are adjacent in the input share a segment.
c10::SmallVector<Segment, 9> window_segments(const Filters& filters, const PixelStrides& tap_strides, int64_t panel) {
  c10::SmallVector<Segment, 9> segments;
  for (int64_t y = 0; y < filters.height; ++y) {
    for (int64_t x = 0; x < filters.width; ++x) {
      const int64_t offset = tap_strides.offset(0, y, x);
      if (!segments.empty() && segments.back().a_offset + segments.back().depth == offset) {
        segments.back().depth += filters.inputs;
      } else {
        segments.push_back({offset, (y * filters.width + x) * filters.inputs * panel, filters.inputs});
      }
    }
  }
  return segments;
}

class DirectConvolution final : public Kernel {
 public:
  DirectConvolution(const Convolution& work, Target target)
      : geometry_(work.window),
        filters_(work),
        tile_(loops_for<TileLoops>(target.isa)),
        finish_(make_finish(work.epilogue, target.isa)),
        addend_(addend_strides(work.epilogue)),
        bands_(geometry_, !geometry_.channels_last() || geometry_.padded(), target.isa),
        segments_(window_segments(filters_, bands_.tap_strides(), tile_.panel)),
        group_floats_(filters_.group_floats(tile_)),
        streams_(group_floats_ > kResidentFloats),
        block_columns_(streams_ ? tile_.width[kTileRows] : filters_.outputs),
        group_blocks_(ceil_div(filters_.outputs, block_columns_)),
        grid_(plan_tasks(target)) {}

  std::string_view name() const override { return "convolution"; }

  size_t scratch_bytes() const override { return grid_.tasks() * bands_.scratch_floats() * sizeof(float); }

  std::optional<Packing> packing() const override {
    return filters_.packing(Filters::Form::Panels, tile_.lanes, filters_.groups * group_floats_);
  }

  void pack(const float* source, float* packed) const override { filters_.pack_panels(tile_, source, packed); }

  void run(const Operands& operands) const override {
    const ConvolutionOperands call(operands);
    grid_.run([&](int task, Range pixels, Range blocks) {
      bands_.for_each(pixels, [&](const Band& band) {
        const BandInput input = bands_.input(band, call.images, call.scratch + task * bands_.scratch_floats());
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          multiply(call, band, input.data + input.offset, block, block + 1 < blocks.end);
        }
      });
    });
  }

 private:
  TaskGrid plan_tasks(Target target) const {
    const int64_t pixels = geometry_.out_pixels(), blocks = filters_.groups * group_blocks_;
    const int64_t fmas_per_pixel = filters_.groups * ceil_div(filters_.outputs, tile_.lanes) * filters_.depth();
    const double cycles = static_cast<double>(pixels) * static_cast<double>(fmas_per_pixel) / 2;
    return {task_count(target, pixels * blocks, cycles), pixels, blocks, block_columns_};
  }

  /// Computes one block of output channels for a band.
  void multiply(const ConvolutionOperands& call, const Band& band, const float* input, int64_t block,
                bool another_follows) const {
    const int64_t group = block / group_blocks_, begin = block % group_blocks_ * block_columns_;
    const int64_t channel = group * filters_.outputs, depth = filters_.depth();
    Strip strip{.begin = begin,
                .end = lesser(begin + block_columns_, filters_.outputs),
                .segments = segments_.data(),
                .segment_count = static_cast<int64_t>(segments_.size()),
                .b = call.weights + group * group_floats_,
                .b_step = tile_.panel,
                .panel_stride = depth * tile_.panel,
                .finish = &finish_,
                .scale = offset_unless_null(call.scale, channel),
                .bias = offset_unless_null(call.bias, channel)};
    input += group * filters_.inputs;
    float* out = call.out + geometry_.out.offset(band.image, band.y, band.x) + channel;
    const float* addend = offset_unless_null(call.addend, addend_.offset(band.image, band.y, band.x) + channel);

    const Strips strips(band.pixels());
    const float* next_weights = strip.b + round_up(strip.end, tile_.panel) * depth;
    strip.prefetch_step = streams_ && another_follows ? strips.prefetch_step(tile_) : 0;
    Cursor pixel;
    for (int64_t i = 0; i < strips.count(); ++i) {
      const int rows = strips.rows(i);
      for (int row = 0; row < rows; ++row, pixel.advance(band)) {
        strip.a[row] = input + pixel.offset(bands_.window_strides());
        strip.out[row] = out + pixel.offset(geometry_.out);
        if (addend != nullptr) {
          strip.addend[row] = addend + pixel.offset(addend_);
        }
      }
      if (strip.prefetch_step != 0) {
        strip.prefetch = reinterpret_cast<const std::byte*>(next_weights) + i * depth * strip.prefetch_step;
      }
      tile_.multiply[rows](strip);
    }
  }

  Geometry geometry_;
  Filters filters_;
  const TileLoops& tile_;
  Finish finish_;
  PixelStrides addend_;
  Bands bands_;
  c10::SmallVector<Segment, 9> segments_;
  int64_t group_floats_;
  bool streams_;
  int64_t block_columns_, group_blocks_;
  TaskGrid grid_;
};

}  // namespace

KernelPtr make_direct_convolution(const Convolution& work, Target target) {
  return std::make_unique<DirectConvolution>(work, target);
}

}  // namespace stillrun::kernels
