#include "ops/kernels/quantized/quantized_gemm.h"

#include <algorithm>

#include "ops/kernels/convolution/convolution_schedule.h"
#include "ops/kernels/convolution/methods.h"
#include "ops/kernels/loop_nest.h"
#include "ops/kernels/quantized/amx.h"
#include "ops/kernels/quantized/operand_rows.h"
#include "ops/kernels/quantized/quantized_columns.h"

namespace stillrun::kernels {
namespace {

/// With the image as dense words of activations, which the machinery of windows takes for floats.
Convolution in_words(Convolution work, const ActivationFormat& format) {
  Dims& sizes = work.window.in_sizes;
  sizes[1] = format.row_bytes() / int64_t{sizeof(float)};
  work.window.in_strides = {sizes[2] * sizes[3] * sizes[1], 1, sizes[3] * sizes[1], sizes[1]};
  return work;
}

class QuantizedGemm final : public Kernel {
 public:
  /// `work` is in words, and `layout` is that of the weights.
  QuantizedGemm(const Convolution& work, const PanelLayout& layout, const OperandFormats& formats, Target target)
      : geometry_(work.window),
        filters_(work),
        loops_(loops_for<QuantizedLoops>(target.isa)),
        multiply_(loops_.dots[static_cast<size_t>(formats.left.value().dot)]),
        columns_(layout, work.encoding, work.epilogue, formats, target.isa),
        bands_(geometry_, geometry_.padded(), target),
        segments_(filters_.segments(bands_.tap_strides(), {.count = filters_.height}, {.count = filters_.width},
                                    filters_.inputs)),
        left_(formats.left, {}, work.window.in_sizes),
        addend_(formats.addend, addend_strides(work.epilogue), work.window.out_sizes),
        out_(formats.out, geometry_.out, work.window.out_sizes),
        out_format_(formats.out),
        out_scale_(formats.out ? formats.out->fixed_scale() : QuantParams{}),
        zero_without_sums_(bias_of_bytes(formats.left.value().dot)),
        by_image_(formats.left.value().by_image),
        streams_(should_stream(work.encoding, layout, target)),
        reads_nibbles_(work.encoding.format == Format::Int4 && (streams_ || geometry_.out_pixels() <= kStreamingRows) &&
                       layout.inputs % kNibbleRun == 0),
        group_words_(formats.left.value().groups() > 1 ? formats.left.value().group / 4 : filters_.depth()),
        is_bfloat16_(!formats.left.value().has_scales()),
        amx_(suits_amx(formats.left.value()) ? amx_for(geometry_.out_pixels(), filters_.depth(), target) : nullptr),
        staged_stride_(amx_ ? round_up(filters_.depth(), kAmxSide) : 0),
        staged_rows_(amx_ ? even_piece(bands_.most_pixels(), target.caches.l2 / 4 / staged_stride_, kAmxRows) : 0),
        block_columns_(choose_block_columns(target)),
        group_blocks_(ceil_div(filters_.outputs, block_columns_)),
        staged_floats_(staged_rows_ * staged_stride_ + (amx_       ? kAmxRows
                                                        : streams_ ? kMostStreamedRows
                                                                   : 0) *
                                                           block_columns_),
        task_floats_(bands_.scratch_floats() + staged_floats_ +
                     columns_.scratch_floats(block_columns_, reads_nibbles_)),
        grid_(count_tasks(target), geometry_.out_pixels(), filters_.groups * group_blocks_, block_columns_) {
    if (group_words_ < filters_.depth()) {
      segments_.clear();
      for (int64_t k = 0; k < filters_.inputs; k += group_words_) {
        segments_.push_back({k, k * kPanelColumns, lesser(group_words_, filters_.inputs - k)});
      }
    }
  }

  std::string_view name() const override {
    constexpr std::string_view kNames[2][2] = {{"quantized_gemm", "quantized_convolution"},
                                               {"amx_gemm", "amx_convolution"}};
    return kNames[amx_ != nullptr][by_image_];
  }
  size_t scratch_bytes() const override {
    return grid_.tasks() * task_floats_ * sizeof(float) + clipped_samples() * (sizeof(Clipping) + sizeof(int32_t));
  }
  bool skips_rows() const override { return !by_image_ && geometry_.out_pixels() == geometry_.out_width; }
  std::optional<Packing> packing() const override { return columns_.packing(); }
  void derive(const float* panels, float* sums) const override { columns_.derive(panels, sums); }

  void run(const Operands& operands) const override {
    const EpilogueOperands call(operands);
    QuantParams* const out_scales = out_.first_scale(call.out);
    std::fill_n(out_scales, out_.scale_count, out_scale_);
    const std::span clipping(reinterpret_cast<Clipping*>(call.scratch + grid_.tasks() * task_floats_),
                             clipped_samples());
    std::ranges::fill(clipping, Clipping{});
    Pass pass = pass_for(left_.first_scale(call.left), skips_rows() ? operands.rows : std::nullopt);
    pass.clipping = clipping.empty() ? nullptr : clipping.data();
    multiply_all(operands, pass);
    while (!clipping.empty() &&
           out_format_.value().widen(clipping, out_scales,
                                     geometry_.out_pixels() / out_.scale_count * geometry_.out_channels)) {
      pass.is_repeated = true;
      if (skips_rows()) {
        pass.rows = widened_rows(out_scales, reinterpret_cast<int32_t*>(clipping.data() + clipping.size()));
      }
      multiply_all(operands, pass);
    }
  }

 private:
  /// One walk over the output.
  struct Pass {
    bool has_zeros = false;  ///< Some row of the input needs the weights' sums.
    float gain = 1;
    Clipping* clipping = nullptr;
    bool is_repeated = false;  ///< Only the samples whose scales have been widened are computed.
    std::optional<std::span<const int32_t>> rows;
  };

  /// The pixels of a band, from one of them on.
  struct Walk {
    const Band* band;
    const float* input;
    const int32_t* listed;  ///< Unless null, the band counts among these rows.
    Cursor pixel;

    Cursor in_band() const { return listed != nullptr ? Cursor{.x = listed[band->x + pixel.x] - band->x} : pixel; }
    Cursor in_output() const { return {band->image + pixel.image, band->y + pixel.y, band->x + in_band().x}; }
  };

  bool should_stream(const Encoding& encoding, const PanelLayout& layout, Target target) const {
    const int64_t rows = geometry_.out_pixels();
    return target.vendor == Vendor::Amd && rows <= kMostStreamedRows && multiply_.stream[rows] != nullptr &&
           !by_image_ && filters_.outputs * filters_.depth() > target.caches.l1 &&
           (encoding.format != Format::Int4 || layout.inputs % kNibbleRun == 0);
  }

  bool suits_amx(const ActivationFormat& left) const {
    return (left.dot == Dot::Vnni || is_bfloat16_) && filters_.groups == 1 &&
           (group_words_ == filters_.depth() || group_words_ % kAmxSide == 0);
  }

  size_t clipped_samples() const { return out_format_ && out_format_->may_widen() ? out_.scale_count : 0; }

  Pass pass_for(const QuantParams* scales, std::optional<std::span<const int32_t>> rows) const {
    Pass pass{.rows = rows};
    const auto look_at = [&](int64_t first, int64_t count) {
      for (const QuantParams& one : std::span(scales + first, count)) {
        pass.has_zeros = pass.has_zeros || one.zero != zero_without_sums_;
        pass.gain = one.scale > 0x1p64F ? 0x1p-32F : pass.gain;  // A sum has 32 bits.
      }
    };
    if (rows) {
      std::ranges::for_each(*rows, [&](int64_t row) { look_at(row * left_.scales.x, left_.scales.x); });
    } else {
      look_at(0, left_.scale_count);
    }
    return pass;
  }

  std::span<const int32_t> widened_rows(const QuantParams* scales, int32_t* list) const {
    size_t count = 0;
    for (int32_t row = 0; row < out_.scale_count; ++row) {
      if (scales[row].scale > out_scale_.scale) {
        list[count++] = row;
      }
    }
    return {list, count};
  }

  void multiply_all(const Operands& operands, const Pass& pass) const {
    const EpilogueOperands call(operands);
    const auto padding = [&](int64_t image) {
      return left_.scale_count == 0 ? 0 : static_cast<uint32_t>(left_.first_scale(call.left)[image].zero) * 0x01010101;
    };
    grid_.run(pass.rows ? std::ssize(*pass.rows) : geometry_.out_pixels(), [&](int task, Range pixels, Range blocks) {
      const AmxScope scope(amx_);
      bands_.for_each(pixels, [&](const Band& band) {
        float* scratch = call.scratch + task * task_floats_;
        const BandInput input = bands_.input(band, call.left, scratch, padding);
        const Walk walk{&band, input.data + input.offset, pass.rows ? pass.rows->data() : nullptr};
        scratch += bands_.scratch_floats();
        if (amx_ != nullptr) {
          return multiply_on_amx(operands, pass, walk, blocks, scratch);
        }
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          streams_ ? stream(operands, pass, walk, block, scratch) : multiply(operands, pass, walk, block, scratch);
        }
      });
    });
  }

  int count_tasks(Target target) const {
    // The weights come from memory, and sharing that wait pays even for a short product, as its results are few.
    constexpr int64_t kWaitInRows = 96;
    const int64_t dots_per_pixel = filters_.groups * ceil_div(filters_.outputs, loops_.lanes) * (filters_.depth() + 16);
    const double cycles =
        static_cast<double>(geometry_.out_pixels() + kWaitInRows) * static_cast<double>(dots_per_pixel) / 2;
    return task_count(target, target.threads, cycles);
  }

  /// A block stays in L1 while the strips pass over it. One strip reads it once, so then each task has a few long ones.
  int64_t choose_block_columns(Target target) const {
    constexpr int64_t kStreamedColumns = 512, kAmxColumns = 256;
    if (amx_ != nullptr) {
      const int64_t shared =
          ceil_div(filters_.outputs, ceil_div(count_tasks(target) * kAmxRows, geometry_.out_pixels()));
      return even_piece(filters_.outputs, std::min({kAmxColumns, target.caches.l2 / 4 / filters_.depth(), shared}),
                        2 * kPanelColumns);
    }
    if (streams_ ||
        (geometry_.out_pixels() <= kStreamingRows && (reads_nibbles_ || columns_.parts().format != Format::Int4))) {
      const int64_t tasks = count_tasks(target), blocks = round_up(ceil_div(filters_.outputs, kStreamedColumns), tasks);
      return round_up(ceil_div(filters_.outputs, blocks), (streams_ ? 1 : tasks == 1 ? 8 : 2) * kPanelColumns);
    }
    return even_piece(filters_.outputs, target.caches.l1 / 2 / filters_.depth(), loops_.width);
  }

  /// Readies a strip for a block of columns, and gives their first panel.
  const float* prepare(QuantizedStrip& strip, const Operands& operands, const Pass& pass, int64_t block,
                       float* scratch) const {
    const int64_t first = block % group_blocks_ * block_columns_;
    strip.reads_nibbles = reads_nibbles_;
    strip.a_gain = pass.gain;
    strip.clipping = pass.clipping;
    strip.first_out_scale = out_.first_scale(EpilogueOperands(operands).out);
    strip.widened_from = pass.is_repeated ? out_scale_.scale : 0;
    strip.segments = segments_.data();
    strip.segment_count = group_words_ < filters_.depth() ? 1 : std::ssize(segments_);
    strip.addend[0] = nullptr;
    return columns_.prepare(strip, operands, block / group_blocks_, first,
                            lesser(block_columns_, filters_.outputs - first), pass.has_zeros, scratch);
  }

  void combine(QuantizedStrip& strip, const Operands& operands, int64_t block, float* scratch) const {
    columns_.combine(strip, operands, block / group_blocks_, block % group_blocks_ * block_columns_, scratch);
  }

  int64_t first_channel(int64_t block) const {
    return block / group_blocks_ * filters_.outputs + block % group_blocks_ * block_columns_;
  }

  /// Points the strip at the walk's next rows. Tells whether the pass computes them.
  bool take_rows(QuantizedStrip& strip, int64_t rows, Walk& walk, const EpilogueOperands& call, int64_t channel) const {
    for (int64_t row = 0; row < rows;) {
      const int64_t run = walk.listed != nullptr ? 1 : lesser(rows - row, walk.band->columns - walk.pixel.x);
      const Cursor at = walk.in_output();
      point(strip.a + row, run, walk.input, bands_.window_strides(), walk.in_band());
      point(strip.a_scales + row, run, left_.first_scale(call.left), left_.scales, at);
      point_at_bytes(strip.out + row, run, call.out, out_, at, channel);
      if (strip.encode != nullptr) {
        point(strip.out_scales + row, run, out_.first_scale(call.out), out_.scales, at);
      }
      if (call.addend != nullptr) {
        point_at_bytes(strip.addend + row, run, call.addend, addend_, at, channel);
        point(strip.addend_scales + row, run, addend_.first_scale(call.addend), addend_.scales, at);
      }
      walk.pixel.advance(run, *walk.band);
      row += run;
    }
    const auto is_widened = [&](const QuantParams* scale) { return load_scale(*scale).scale > out_scale_.scale; };
    return strip.widened_from == 0 || std::any_of(strip.out_scales, strip.out_scales + rows, is_widened);
  }

  /// Computes a block of columns for a band. Its strips share the fetching of the next block's weights.
  void multiply(const Operands& operands, const Pass& pass, Walk walk, int64_t block, float* scratch) const {
    const EpilogueOperands call(operands);
    QuantizedStrip strip;
    const float* const panels = prepare(strip, operands, pass, block, scratch);
    combine(strip, operands, block, scratch);
    const int64_t channel = first_channel(block), pixels = walk.band->pixels();
    walk.input += block / group_blocks_ * filters_.inputs;

    const int64_t bytes = ceil_div(strip.end, kPanelColumns) * columns_.parts().panel_floats * int64_t{sizeof(float)};
    const int64_t steps = ceil_div(strip.end, loops_.width) * filters_.depth();
    const bool fetches = pixels > kStreamingRows && block + 1 < filters_.groups * group_blocks_;
    strip.prefetch_step = !fetches ? 0 : lesser(ceil_div(bytes, ceil_div(pixels, kTileRows) * steps), 64);
    auto ahead = reinterpret_cast<uintptr_t>(panels) + (!fetches ? 0 : bytes);

    for (int64_t left = pixels; left > 0; ahead += steps * strip.prefetch_step) {
      const int64_t rows = strip_height(left);
      strip.prefetch = reinterpret_cast<const void*>(ahead);  // NOLINT(performance-no-int-to-ptr)
      if (take_rows(strip, rows, walk, call, channel)) {
        multiply_.multiply[rows](strip);
      }
      left -= rows;
    }
  }

  /// The scales lie after each panel's weights, so they are read when the stream has passed them.
  void stream(const Operands& operands, const Pass& pass, Walk walk, int64_t block, float* scratch) const {
    QuantizedStrip strip;
    prepare(strip, operands, pass, block, scratch + staged_floats_);
    const EpilogueOperands call(operands);
    const int64_t count = walk.band->pixels();
    StreamedRows rows;
    Walk ahead = walk;
    for (int64_t row = 0; row < count; ++row, ahead.pixel.advance(1, *walk.band)) {
      point(rows.a + row, 1, walk.input, bands_.window_strides(), ahead.in_band());
      point(rows.a_scales + row, 1, left_.first_scale(call.left), left_.scales, ahead.in_output());
    }
    std::fill(rows.a + count, std::end(rows.a), rows.a[0]);
    std::fill(rows.a_scales + count, std::end(rows.a_scales), rows.a_scales[0]);
    strip.partial_stride = block_columns_;
    multiply_.stream[count](strip, rows, scratch);
    combine(strip, operands, block, scratch + staged_floats_);
    finish(strip, call, walk, count, block, scratch);
  }

  /// Applies the epilogue to the sums of the walk's next rows.
  void finish(QuantizedStrip& strip, const EpilogueOperands& call, Walk& walk, int64_t rows, int64_t block,
              const float* sums) const {
    for (int64_t row = 0, height = 0; row < rows; row += height) {
      height = strip_height(rows - row);
      strip.partial = sums + row * block_columns_;
      if (take_rows(strip, height, walk, call, first_channel(block))) {
        loops_.finish[height](strip);
      }
    }
  }

  /// A tile's rows are evenly spaced, so the windows are first copied side by side, once for all the blocks.
  void multiply_on_amx(const Operands& operands, const Pass& pass, Walk walk, Range blocks, float* scratch) const {
    for (int64_t left = walk.band->pixels(); left > 0; left -= staged_rows_) {
      const Walk start = walk;
      const int64_t rows = lesser(left, staged_rows_);
      for (int64_t row = 0; row < rows; ++row, walk.pixel.advance(1, *walk.band)) {
        stage_for_amx(walk.input + bands_.window_strides().offset(walk.pixel.image, walk.pixel.y, walk.in_band().x),
                      segments_, scratch + row * staged_stride_);
      }
      for (int64_t block = blocks.begin; block < blocks.end; ++block) {
        multiply_staged(operands, pass, start, rows, block, scratch);
      }
    }
  }

  void multiply_staged(const Operands& operands, const Pass& pass, Walk walk, int64_t rows, int64_t block,
                       float* scratch) const {
    const EpilogueOperands call(operands);
    QuantizedStrip strip;
    prepare(strip, operands, pass, block, scratch + staged_floats_);
    combine(strip, operands, block, scratch + staged_floats_);
    float* const totals = scratch + staged_rows_ * staged_stride_;
    strip.partial_stride = block_columns_;
    for (int64_t first = 0; first < rows; first += kAmxRows) {
      const WordProduct product{scratch + first * staged_stride_,
                                lesser(kAmxRows, rows - first),
                                staged_stride_,
                                strip.b,
                                strip.end,
                                strip.panel_stride,
                                filters_.depth(),
                                totals,
                                block_columns_};
      if (is_bfloat16_) {
        amx_->multiply_bfloat16(product);
      } else {
        std::array<const QuantParams*, kAmxRows> scales;
        Walk ahead = walk;
        for (int64_t row = 0; row < product.rows; ++row, ahead.pixel.advance(1, *walk.band)) {
          point(&scales[row], 1, left_.first_scale(call.left), left_.scales, ahead.in_output());
        }
        amx_->multiply_bytes(product, {group_words_, scales.data(), pass.gain, strip.sums, strip.sums_stride});
      }
      finish(strip, call, walk, product.rows, block, totals);
    }
  }

  Geometry geometry_;
  Filters filters_;
  const QuantizedLoops& loops_;
  const QuantizedLoops::ByRows& multiply_;
  QuantizedColumns columns_;
  Bands bands_;
  Segments segments_;
  OperandRows left_, addend_, out_;
  std::optional<ActivationFormat> out_format_;
  QuantParams out_scale_;
  int32_t zero_without_sums_;
  bool by_image_, streams_, reads_nibbles_;
  int64_t group_words_;  // That share a scale.
  bool is_bfloat16_;
  const AmxLoops* amx_;
  int64_t staged_stride_, staged_rows_;
  int64_t block_columns_, group_blocks_;
  int64_t staged_floats_, task_floats_;
  TaskGrid grid_;
};

/// Over the output and the addend.
LoopNest row_loops(const Gemm& work) {
  const Dims& addend_strides = work.epilogue.has_addend ? work.epilogue.addend_strides : work.out_strides;
  LoopNest rows({work.sizes.data(), work.sizes.size() - 1}, std::array{work.out_strides.data(), addend_strides.data()});
  rows.coalesce();
  return rows;
}

}  // namespace

bool can_take_quantized(const Gemm& work) {
  return row_loops(work).loops().size() <= 3;
}

KernelPtr make_quantized_kernel(const Gemm& work, const OperandFormats& formats, Target target) {
  LoopNest rows = row_loops(work);
  const LoopNest::Loop x = rows.take_innermost(), y = rows.take_innermost(), image = rows.take_innermost();
  const auto strides = [&](size_t i) { return Dims{image.strides[i], 1, y.strides[i], x.strides[i]}; };
  Convolution one_tap{.window = {.in_sizes = {image.size, work.depth, y.size, x.size},
                                 .out_sizes = {image.size, work.sizes.back(), y.size, x.size},
                                 .out_strides = strides(0)},
                      .weight_strides = Dims(4, 0),
                      .epilogue = work.epilogue,
                      .encoding = work.encoding};
  one_tap.epilogue.addend_strides = strides(1);
  return std::make_unique<QuantizedGemm>(in_words(one_tap, formats.left.value()), panels_of(work), formats, target);
}

KernelPtr make_quantized_kernel(const Convolution& work, const OperandFormats& formats, Target target) {
  return std::make_unique<QuantizedGemm>(in_words(work, formats.left.value()), panels_of(work), formats, target);
}

}  // namespace stillrun::kernels
