#include "ops/kernels/quantized/quantized_gemm.h"

#include <algorithm>

#include "ops/kernels/convolution/convolution_schedule.h"
#include "ops/kernels/convolution/methods.h"
#include "ops/kernels/convolution/window_bands.h"
#include "ops/kernels/loop_nest.h"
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

/// Where the rows of an operand are, and their scales if it is quantized.
struct Rows {
  Rows(const std::optional<ActivationFormat>& format, const PixelStrides& strides, const Dims& sizes)
      : element_bytes(format ? format->value_bytes() : int64_t{sizeof(float)}),
        bytes{strides.image * element_bytes, strides.y * element_bytes, strides.x * element_bytes} {
    if (format && format->has_scales()) {
      const int64_t groups = format->groups(), rows = sizes[0] * sizes[2] * sizes[3];
      scales = format->by_image ? PixelStrides{1, 0, 0}
                                : PixelStrides{sizes[2] * sizes[3] * groups, sizes[3] * groups, groups};
      scales_offset = format->scales_offset(rows);
      scale_count = format->scale_count(rows, sizes[0]);
    }
  }

  template <class Float>
  auto* first_scale(Float* data) const {
    using Scale = std::conditional_t<std::is_const_v<Float>, const QuantParams, QuantParams>;
    return reinterpret_cast<Scale*>(data + scales_offset / sizeof(float));
  }

  int64_t element_bytes;
  PixelStrides bytes, scales;
  int64_t scales_offset = 0, scale_count = 0;
};

/// Lists `count` pixels of one row of an operand, from a column on.
template <class Float>
void point_at_bytes(Float** pointers, int64_t count, Float* data, const Rows& rows, const Cursor& at, int64_t column) {
  using Byte = std::conditional_t<std::is_const_v<Float>, const std::byte, std::byte>;
  Byte* first = reinterpret_cast<Byte*>(data) + rows.bytes.offset(at.image, at.y, at.x) + column * rows.element_bytes;
  for (int64_t i = 0; i < count; ++i) {
    pointers[i] = reinterpret_cast<Float*>(first + i * rows.bytes.x);
  }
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
        reads_nibbles_(work.encoding.format == Format::Int4 && geometry_.out_pixels() <= kStreamingRows &&
                       layout.inputs % kNibbleRun == 0),
        block_columns_(choose_block_columns(target)),
        group_blocks_(ceil_div(filters_.outputs, block_columns_)),
        task_floats_(bands_.scratch_floats() + columns_.scratch_floats(block_columns_, reads_nibbles_)),
        grid_(count_tasks(target), geometry_.out_pixels(), filters_.groups * group_blocks_, block_columns_) {
    if (const ActivationFormat& left = formats.left.value(); left.groups() > 1) {
      segments_.clear();
      for (int64_t k = 0; k < filters_.inputs; k += left.group / 4) {
        segments_.push_back({k, k * kPanelColumns, lesser(left.group / 4, filters_.inputs - k)});
      }
    }
  }

  std::string_view name() const override { return by_image_ ? "quantized_convolution" : "quantized_gemm"; }
  size_t scratch_bytes() const override {
    return grid_.tasks() * task_floats_ * sizeof(float) + clipped_samples() * sizeof(Clipping);
  }
  std::optional<Packing> packing() const override { return columns_.packing(); }
  void derive(const float* panels, float* sums) const override { columns_.derive(panels, sums); }

  void run(const Operands& operands) const override {
    const EpilogueOperands call(operands);
    QuantParams* const out_scales = out_.first_scale(call.out);
    std::fill_n(out_scales, out_.scale_count, out_scale_);
    const std::span clipping(reinterpret_cast<Clipping*>(call.scratch + grid_.tasks() * task_floats_),
                             clipped_samples());
    std::ranges::fill(clipping, Clipping{});
    Pass pass = pass_for({left_.first_scale(call.left), static_cast<size_t>(left_.scale_count)});
    pass.clipping = clipping.empty() ? nullptr : clipping.data();
    multiply_all(operands, pass);
    while (!clipping.empty() &&
           out_format_.value().widen(clipping, out_scales,
                                     geometry_.out_pixels() / out_.scale_count * geometry_.out_channels)) {
      pass.is_repeated = true;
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
  };

  size_t clipped_samples() const { return out_format_ && out_format_->may_widen() ? out_.scale_count : 0; }

  Pass pass_for(std::span<const QuantParams> scales) const {
    Pass pass;
    for (const QuantParams& one : scales) {
      pass.has_zeros = pass.has_zeros || one.zero != zero_without_sums_;
      pass.gain = one.scale > 0x1p64F ? 0x1p-32F : pass.gain;  // A sum has 32 bits.
    }
    return pass;
  }

  void multiply_all(const Operands& operands, const Pass& pass) const {
    const EpilogueOperands call(operands);
    const auto padding = [&](int64_t image) {
      return left_.scale_count == 0 ? 0 : static_cast<uint32_t>(left_.first_scale(call.left)[image].zero) * 0x01010101;
    };
    grid_.run([&](int task, Range pixels, Range blocks) {
      bands_.for_each(pixels, [&](const Band& band) {
        float* scratch = call.scratch + task * task_floats_;
        const BandInput input = bands_.input(band, call.left, scratch, padding);
        for (int64_t block = blocks.begin; block < blocks.end; ++block) {
          multiply(operands, pass, band, input.data + input.offset, block, scratch + bands_.scratch_floats());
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
    constexpr int64_t kStreamedColumns = 512;
    if (geometry_.out_pixels() <= kStreamingRows && (reads_nibbles_ || columns_.parts().format != Format::Int4)) {
      const int64_t tasks = count_tasks(target), blocks = round_up(ceil_div(filters_.outputs, kStreamedColumns), tasks);
      return round_up(ceil_div(filters_.outputs, blocks), tasks == 1 ? 8 * kPanelColumns : 2 * kPanelColumns);
    }
    return even_piece(filters_.outputs, target.caches.l1 / 2 / filters_.depth(), loops_.width);
  }

  /// Computes a block of columns for a band. Its strips share the fetching of the next block's weights.
  void multiply(const Operands& operands, const Pass& pass, const Band& band, const float* input, int64_t block,
                float* scratch) const {
    const EpilogueOperands call(operands);
    const int64_t group = block / group_blocks_, first = block % group_blocks_ * block_columns_;
    const int64_t columns = lesser(block_columns_, filters_.outputs - first),
                  channel = group * filters_.outputs + first;
    QuantizedStrip strip;
    strip.reads_nibbles = reads_nibbles_;
    strip.a_gain = pass.gain;
    strip.clipping = pass.clipping;
    strip.first_out_scale = out_.first_scale(call.out);
    strip.widened_from = pass.is_repeated ? out_scale_.scale : 0;
    const float* const panels = columns_.prepare(strip, operands, group, first, columns, pass.has_zeros, scratch);
    strip.segments = segments_.data();
    strip.segment_count = strip.groups > 1 ? 1 : std::ssize(segments_);
    strip.addend[0] = nullptr;
    input += group * filters_.inputs;

    const int64_t bytes = ceil_div(columns, kPanelColumns) * columns_.parts().panel_floats * int64_t{sizeof(float)};
    const int64_t steps = ceil_div(columns, loops_.width) * filters_.depth();
    const bool fetches = band.pixels() > kTileRows && block + 1 < filters_.groups * group_blocks_;
    strip.prefetch_step = !fetches ? 0 : lesser(ceil_div(bytes, ceil_div(band.pixels(), kTileRows) * steps), 64);
    auto ahead = reinterpret_cast<uintptr_t>(panels) + (!fetches ? 0 : bytes);

    Cursor pixel;
    for (int64_t left = band.pixels(); left > 0; ahead += steps * strip.prefetch_step) {
      const int64_t rows = strip_height(left);
      for (int64_t row = 0; row < rows;) {
        const int64_t run = lesser(rows - row, band.columns - pixel.x);
        const Cursor at{band.image + pixel.image, band.y + pixel.y, band.x + pixel.x};
        point(strip.a + row, run, input, bands_.window_strides(), pixel);
        point(strip.a_scales + row, run, left_.first_scale(call.left), left_.scales, at);
        point_at_bytes(strip.out + row, run, call.out, out_, at, channel);
        if (strip.encode != nullptr) {
          point(strip.out_scales + row, run, out_.first_scale(call.out), out_.scales, at);
        }
        if (call.addend != nullptr) {
          point_at_bytes(strip.addend + row, run, call.addend, addend_, at, channel);
          point(strip.addend_scales + row, run, addend_.first_scale(call.addend), addend_.scales, at);
        }
        pixel.advance(run, band);
        row += run;
      }
      strip.prefetch = reinterpret_cast<const void*>(ahead);  // NOLINT(performance-no-int-to-ptr)
      const auto is_widened = [&](const QuantParams* scale) { return load_scale(*scale).scale > out_scale_.scale; };
      if (!pass.is_repeated || std::any_of(strip.out_scales, strip.out_scales + rows, is_widened)) {
        multiply_.multiply[rows](strip);
      }
      left -= rows;
    }
  }

  Geometry geometry_;
  Filters filters_;
  const QuantizedLoops& loops_;
  const QuantizedLoops::ByRows& multiply_;
  QuantizedColumns columns_;
  Bands bands_;
  Segments segments_;
  Rows left_, addend_, out_;
  std::optional<ActivationFormat> out_format_;
  QuantParams out_scale_;
  int32_t zero_without_sums_;
  bool by_image_, reads_nibbles_;
  int64_t block_columns_, group_blocks_;
  int64_t task_floats_;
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
