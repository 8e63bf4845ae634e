#include "ops/kernels/convolution/convolution.h"
#include "ops/kernels/convolution/convolution_schedule.h"
#include "ops/kernels/convolution/window_bands.h"

namespace stillrun::kernels {
namespace {

// A block of weights this large stays near the core while all the strips of a band pass over it.
constexpr int64_t kBlockFloats = 16 * 1024;

/// Visits the pixels of a band in row-major order.
struct Cursor {
  int64_t image = 0, y = 0, x = 0;

  /// At most to the end of the row.
  void advance(int64_t pixels, const Band& band) {
    x += pixels;
    if (x == band.columns) {
      x = 0;
      if (++y == band.rows) {
        y = 0;
        ++image;
      }
    }
  }
};

/// Lists `count` pixels of one row.
template <class Float>
void point(Float** pointers, int64_t count, Float* band, const PixelStrides& strides, const Cursor& first) {
  Float* pixel = band + strides.offset(first.image, first.y, first.x);
  for (int64_t i = 0; i < count; ++i) {
    pointers[i] = pixel + i * strides.x;
  }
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
        segments_(filters_.segments(bands_.tap_strides())),
        group_floats_(filters_.group_floats()),
        block_columns_(even_piece(filters_.outputs, kBlockFloats / filters_.depth(), tile_.width[kTileRows])),
        group_blocks_(ceil_div(filters_.outputs, block_columns_)),
        grid_(plan_tasks(target)) {}

  std::string_view name() const override { return "convolution"; }

  size_t scratch_bytes() const override { return grid_.tasks() * bands_.scratch_floats() * sizeof(float); }

  std::optional<Packing> packing() const override { return Packing{.panels = filters_.panels()}; }

  void run(const Operands& operands) const override {
    const EpilogueOperands call(operands);
    grid_.run([&](int task, Range pixels, Range blocks) {
      bands_.for_each(pixels, [&](const Band& band) {
        const BandInput input = bands_.input(band, call.left, call.scratch + task * bands_.scratch_floats());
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

  /// The bytes that a tile stores for each step of the depth, up to what it can fetch.
  int64_t output_prefetch_step() const {
    const int64_t row_bytes = tile_.width[kTileRows] * static_cast<int64_t>(sizeof(float));
    return lesser(kTileRows * row_bytes / filters_.depth(), row_bytes / 2);
  }

  /// Computes one block of output channels for a band.
  void multiply(const EpilogueOperands& call, const Band& band, const float* input, int64_t block,
                bool another_follows) const {
    const int64_t group = block / group_blocks_, begin = block % group_blocks_ * block_columns_;
    const int64_t channel = group * filters_.outputs, depth = filters_.depth();
    Strip strip{.begin = begin,
                .end = lesser(begin + block_columns_, filters_.outputs),
                .segments = segments_.data(),
                .segment_count = static_cast<int64_t>(segments_.size()),
                .b = call.right + group * group_floats_,
                .b_step = kPanelColumns,
                .panel_stride = depth * kPanelColumns,
                .finish = &finish_,
                .scale = offset_unless_null(call.scale, channel),
                .bias = offset_unless_null(call.bias, channel)};
    input += group * filters_.inputs;
    float* out = call.out + geometry_.out.offset(band.image, band.y, band.x) + channel;
    const float* addend = offset_unless_null(call.addend, addend_.offset(band.image, band.y, band.x) + channel);

    // Time spent on one block fetches the weights of the next. An only block leaves it free to fetch the next strip's
    // outputs, which a shallow product would otherwise wait for.
    const int64_t strip_steps = ceil_div(strip.end - begin, tile_.width[kTileRows]) * depth;
    const auto* weights_ahead =
        reinterpret_cast<const std::byte*>(strip.b + round_up(strip.end, kPanelColumns) * depth);
    const bool only_block = filters_.groups * group_blocks_ == 1;
    if (only_block) {
      strip.prefetch_step = output_prefetch_step();
    } else if (another_follows) {
      strip.prefetch_step = weight_prefetch_step(tile_, band.pixels());
    }

    Cursor pixel;
    for (int64_t left = band.pixels(); left > 0; weights_ahead += strip_steps * strip.prefetch_step) {
      const int64_t rows = strip_height(left);
      for (int64_t row = 0; row < rows;) {
        const int64_t run = lesser(rows - row, band.columns - pixel.x);
        point(strip.a + row, run, input, bands_.window_strides(), pixel);
        point(strip.out + row, run, out, geometry_.out, pixel);
        if (addend != nullptr) {
          point(strip.addend + row, run, addend, addend_, pixel);
        }
        pixel.advance(run, band);
        row += run;
      }
      if (only_block) {
        strip.prefetch = strip.out[rows - 1] + geometry_.out.x;
      } else if (another_follows) {
        strip.prefetch = weights_ahead;
      }
      tile_.multiply[rows](strip);
      left -= rows;
    }
  }

  Geometry geometry_;
  Filters filters_;
  const TileLoops& tile_;
  Finish finish_;
  PixelStrides addend_;
  Bands bands_;
  Segments segments_;
  int64_t group_floats_;
  int64_t block_columns_, group_blocks_;
  TaskGrid grid_;
};

}  // namespace

KernelPtr make_direct_convolution(const Convolution& work, Target target) {
  return std::make_unique<DirectConvolution>(work, target);
}

}  // namespace stillrun::kernels
