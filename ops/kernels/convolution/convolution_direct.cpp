#include <algorithm>

#include "ops/kernels/convolution/convolution_schedule.h"
#include "ops/kernels/convolution/methods.h"
#include "ops/kernels/convolution/window_bands.h"
#include "ops/kernels/formats/panel_reader.h"

namespace stillrun::kernels {
namespace {

/// Segments that lie within `span` steps of the panels from step `k` on, which is where their offsets count from.
struct Pass {
  Segments segments;
  int64_t k = 0, span = 0;
};

/// Into passes of at most that depth. There is always one.
std::vector<Pass> cut_depth(const Segments& segments, int64_t most) {
  std::vector<Pass> passes(1);
  int64_t room = most;
  for (Segment rest : segments) {
    while (rest.depth > 0) {
      if (room == 0) {
        passes.emplace_back();
        room = most;
      }
      const int64_t depth = lesser(rest.depth, room);
      passes.back().segments.push_back({rest.a_offset, rest.b_offset, depth});
      rest = {rest.a_offset + depth, rest.b_offset + depth * kPanelColumns, rest.depth - depth};
      room -= depth;
    }
  }
  for (auto& [parts, k, span] : passes) {
    k = parts.empty() ? 0 : std::ranges::min(parts, {}, &Segment::b_offset).b_offset / kPanelColumns;
    for (Segment& part : parts) {
      part.b_offset -= k * kPanelColumns;
      span = greater(span, part.b_offset / kPanelColumns + part.depth);
    }
  }
  return passes;
}

class DirectConvolution final : public Kernel {
 public:
  DirectConvolution(const Convolution& work, const Filters& filters, TapRun y, TapRun x, Target target)
      : geometry_(work.window),
        filters_(filters),
        reader_(filters.panels(), work.encoding, target.isa),
        used_depth_(greater(y.count * x.count * filters.inputs, 1)),
        tile_(loops_for<TileLoops>(target.isa)),
        finish_(make_finish(work.epilogue, target.isa)),
        addend_(addend_strides(work.epilogue)),
        bands_(geometry_, !geometry_.channels_last() || geometry_.padded(), target),
        // Two blocks take at most half of L2.
        block_depth_(even_piece(used_depth_, target.caches.l2 / 4 / tile_.width[kTileRows])),
        passes_(cut_depth(filters_.segments(bands_.tap_strides(), y, x, reader_.parts().tap_depth), block_depth_)),
        block_columns_(even_piece(filters_.outputs, most_block_columns(target.caches), tile_.width[kTileRows])),
        group_blocks_(ceil_div(filters_.outputs, block_columns_)),
        widened_floats_(reader_.scratch_floats(block_columns_, std::ranges::max(passes_, {}, &Pass::span).span)),
        task_floats_(bands_.scratch_floats() + widened_floats_ +
                     (passes_.size() > 1 ? bands_.most_pixels() * block_columns_ : 0)),
        grid_(plan_tasks(target)) {}

  std::string_view name() const override { return "convolution"; }

  size_t scratch_bytes() const override { return grid_.tasks() * task_floats_ * sizeof(float); }

  std::optional<Packing> packing() const override { return reader_.packing(); }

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
    return block_floats(tile_, caches, geometry_.out_pixels(), reader_.parts().group_floats, caches.l2 / 16) /
           used_depth_;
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

  PanelReader::Block weights_of(int64_t block, int64_t pass) const {
    const int64_t column = block % group_blocks_ * block_columns_;
    return {block / group_blocks_, column, lesser(block_columns_, filters_.outputs - column), passes_[pass].k,
            passes_[pass].span};
  }

  /// Fetches the next pass of the same columns, or else the first of the next ones.
  Lookahead lookahead(const float* weights, int64_t pixels, int64_t block, int64_t pass) const {
    const bool is_last = pass + 1 == std::ssize(passes_);
    if (is_last && (block + 1 == filters_.groups * group_blocks_ || passes_[0].segments.empty())) {
      return {};
    }
    PanelReader::Block next = is_last ? weights_of(block + 1, 0) : weights_of(block, pass + 1);
    next.depth = block_depth_;
    return reader_.lookahead(tile_, weights, next, pixels);
  }

  /// Adds one pass to a block of output channels for a band. The sums wait in scratch until the last pass.
  void multiply(const EpilogueOperands& call, const Band& band, const float* input, int64_t block, int64_t pass,
                float* scratch) const {
    static constexpr Finish kPlainStore;
    const PanelReader::Block part = weights_of(block, pass);
    const PanelView weights = reader_.read(call.right, part, scratch);
    float* const partial = scratch + widened_floats_;
    const int64_t group = part.group, channel = group * filters_.outputs + part.column;
    const bool is_last = pass + 1 == std::ssize(passes_);
    Strip strip{.end = part.columns,
                .segments = passes_[pass].segments.data(),
                .segment_count = std::ssize(passes_[pass].segments),
                .b = weights.data,
                .b_step = kPanelColumns,
                .panel_stride = weights.stride,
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
    const Lookahead ahead = lookahead(call.right, band.pixels(), block, pass);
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
  PanelReader reader_;
  int64_t used_depth_;
  const TileLoops& tile_;
  Finish finish_;
  PixelStrides addend_;
  Bands bands_;
  int64_t block_depth_;
  std::vector<Pass> passes_;
  int64_t block_columns_, group_blocks_;
  int64_t widened_floats_, task_floats_;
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
