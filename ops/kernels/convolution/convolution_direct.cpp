#include "ops/kernels/convolution/convolution.h"
#include "ops/kernels/convolution/convolution_schedule.h"
#include "ops/kernels/convolution/window_bands.h"
#include "ops/kernels/product/strips.h"

namespace stillrun::kernels {
namespace {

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

/// Into passes of at most that depth. There is always one.
std::vector<Segments> cut_depth(const Segments& segments, int64_t most) {
  std::vector<Segments> passes(1);
  int64_t room = most;
  for (Segment rest : segments) {
    while (rest.depth > 0) {
      if (room == 0) {
        passes.emplace_back();
        room = most;
      }
      const int64_t depth = lesser(rest.depth, room);
      passes.back().push_back({rest.a_offset, rest.b_offset, depth});
      rest = {rest.a_offset + depth, rest.b_offset + depth * kPanelColumns, rest.depth - depth};
      room -= depth;
    }
  }
  return passes;
}

class DirectConvolution final : public Kernel {
 public:
  DirectConvolution(const Convolution& work, const Filters& filters, TapRun y, TapRun x, Target target)
      : geometry_(work.window),
        filters_(filters),
        used_depth_(greater(y.count * x.count * filters.inputs, 1)),
        tile_(loops_for<TileLoops>(target.isa)),
        finish_(make_finish(work.epilogue, target.isa)),
        addend_(addend_strides(work.epilogue)),
        bands_(geometry_, !geometry_.channels_last() || geometry_.padded(), target),
        // Two blocks take at most half of L2.
        block_depth_(even_piece(used_depth_, target.caches.l2 / 4 / tile_.width[kTileRows])),
        passes_(cut_depth(filters_.segments(bands_.tap_strides(), y, x), block_depth_)),
        group_floats_(filters_.group_floats()),
        block_columns_(even_piece(filters_.outputs, most_block_columns(target.caches), tile_.width[kTileRows])),
        group_blocks_(ceil_div(filters_.outputs, block_columns_)),
        task_floats_(bands_.scratch_floats() + (passes_.size() > 1 ? bands_.most_pixels() * block_columns_ : 0)),
        grid_(plan_tasks(target)) {}

  std::string_view name() const override { return "convolution"; }

  size_t scratch_bytes() const override { return grid_.tasks() * task_floats_ * sizeof(float); }

  std::optional<Packing> packing() const override { return Packing{.panels = filters_.panels()}; }

  void run(const Operands& operands) const override {
    const EpilogueOperands call(operands);
    grid_.run([&](int task, Range pixels, Range blocks) {
      bands_.for_each(pixels, [&](const Band& band) {
        float* scratch = call.scratch + task * task_floats_;
        const BandInput input = bands_.input(band, call.left, scratch);
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          for (int64_t pass = 0; pass < std::ssize(passes_); ++pass) {
            multiply(call, band, input.data + input.offset, block, pass, scratch + bands_.scratch_floats());
          }
        }
      });
    });
  }

 private:
  /// A block of weights stays in L2 while all the strips of a band pass over it.
  int64_t most_block_columns(Caches caches) const {
    return block_floats(tile_, caches, geometry_.out_pixels(), group_floats_, caches.l2 / 16) / used_depth_;
  }

  TaskGrid plan_tasks(Target target) const {
    const int64_t pixels = geometry_.out_pixels(), blocks = filters_.groups * group_blocks_;
    const int64_t fmas_per_pixel = filters_.groups * ceil_div(filters_.outputs, tile_.lanes) * used_depth_;
    const double cycles = static_cast<double>(pixels) * static_cast<double>(fmas_per_pixel) / 2;
    return {task_count(target, pixels * blocks, cycles), pixels, blocks, block_columns_};
  }

  /// The bytes that a tile stores for each step of the depth, up to what it can fetch.
  int64_t output_prefetch_step() const {
    const int64_t row_bytes = tile_.width[kTileRows] * static_cast<int64_t>(sizeof(float));
    return lesser(kTileRows * row_bytes / used_depth_, row_bytes / 2);
  }

  /// Fetches the next pass of the same columns, or else the first of the next ones.
  Lookahead lookahead(const Strip& strip, int64_t pixels, int64_t block, int64_t pass) const {
    const int64_t depth = filters_.depth(), columns = strip.end;
    if (pass + 1 < std::ssize(passes_)) {
      return {tile_,       strip.b, strip.panel_stride, pixels, columns, passes_[pass + 1][0].b_offset / kPanelColumns,
              block_depth_};
    }
    if (block + 1 == filters_.groups * group_blocks_ || passes_[0].empty()) {
      return {};
    }
    return {tile_,
            strip.b + round_up(columns, kPanelColumns) * depth,
            strip.panel_stride,
            pixels,
            columns,
            passes_[0][0].b_offset / kPanelColumns,
            block_depth_};
  }

  /// Adds one pass to a block of output channels for a band. The sums wait in `partial` until the last pass.
  void multiply(const EpilogueOperands& call, const Band& band, const float* input, int64_t block, int64_t pass,
                float* partial) const {
    static constexpr Finish kPlainStore;
    const int64_t group = block / group_blocks_, begin = block % group_blocks_ * block_columns_;
    const int64_t channel = group * filters_.outputs + begin;
    const bool is_last = pass + 1 == std::ssize(passes_);
    Strip strip{.end = lesser(block_columns_, filters_.outputs - begin),
                .segments = passes_[pass].data(),
                .segment_count = std::ssize(passes_[pass]),
                .b = call.right + group * group_floats_ + begin * filters_.depth(),
                .b_step = kPanelColumns,
                .panel_stride = filters_.depth() * kPanelColumns,
                .finish = is_last ? &finish_ : &kPlainStore,
                .scale = is_last ? offset_unless_null(call.scale, channel) : nullptr,
                .bias = is_last ? offset_unless_null(call.bias, channel) : nullptr,
                .partial = pass > 0 ? partial : nullptr,
                .partial_stride = block_columns_};
    input += group * filters_.inputs;
    const PixelStrides out_strides = is_last ? geometry_.out
                                             : PixelStrides{band.rows * band.columns * block_columns_,
                                                            band.columns * block_columns_, block_columns_};
    float* out = is_last ? call.out + geometry_.out.offset(band.image, band.y, band.x) + channel : partial;
    const float* addend =
        is_last ? offset_unless_null(call.addend, addend_.offset(band.image, band.y, band.x) + channel) : nullptr;

    // Time spent on one block fetches the weights of the next. An only block leaves it free to fetch the next strip's
    // outputs, which a shallow product would otherwise wait for.
    const bool only_block = filters_.groups * group_blocks_ == 1 && passes_.size() == 1;
    const Lookahead ahead = lookahead(strip, band.pixels(), block, pass);
    strip.prefetch_step = output_prefetch_step();

    Cursor pixel;
    for (int64_t left = band.pixels(), index = 0; left > 0; ++index) {
      const int64_t rows = strip_height(left);
      for (int64_t row = 0; row < rows;) {
        const int64_t run = lesser(rows - row, band.columns - pixel.x);
        point(strip.a + row, run, input, bands_.window_strides(), pixel);
        point(strip.out + row, run, out, out_strides, pixel);
        if (addend != nullptr) {
          point(strip.addend + row, run, addend, addend_, pixel);
        }
        pixel.advance(run, band);
        row += run;
      }
      if (only_block) {
        strip.prefetch = strip.out[rows - 1] + geometry_.out.x;
      } else {
        ahead.aim(strip, index);
      }
      tile_.multiply[rows](strip);
      strip.partial = offset_unless_null(strip.partial, rows * block_columns_);
      left -= rows;
    }
  }

  Geometry geometry_;
  Filters filters_;
  int64_t used_depth_;
  const TileLoops& tile_;
  Finish finish_;
  PixelStrides addend_;
  Bands bands_;
  int64_t block_depth_;
  std::vector<Segments> passes_;
  int64_t group_floats_;
  int64_t block_columns_, group_blocks_;
  int64_t task_floats_;
  TaskGrid grid_;
};

}  // namespace

KernelPtr make_direct_convolution(const Convolution& work, Target target) {
  const Filters filters(work);
  return make_direct_convolution(work, filters, {.count = filters.height}, {.count = filters.width}, target);
}

KernelPtr make_direct_convolution(const Convolution& work, const Filters& filters, TapRun y, TapRun x, Target target) {
  return std::make_unique<DirectConvolution>(work, filters, y, x, target);
}

}  // namespace stillrun::kernels
