#include "ops/kernels/quantized/quantized_columns.h"

#include <cmath>

#include "ops/kernels/convolution/methods.h"

namespace stillrun::kernels {
namespace {

/// `value(factor)` for each column, with room to read a whole vector from any of them. Empty if there is no format.
template <class Value>
std::vector<float> by_column(const std::optional<ActivationFormat>& format, const Value& value) {
  std::vector<float> values;
  if (format) {
    values.resize(format->width + kLineFloats);
    for (int64_t column = 0; column < format->width; ++column) {
      values[column] = value(*format, format->factors.empty() ? 1 : format->factors[column]);
    }
  }
  return values;
}

bool needs_sums(const ActivationFormat& left) {
  return !left.range || left.may_widen() || left.fixed_scale().zero != bias_of_bytes(left.dot);
}

}  // namespace

QuantizedColumns::QuantizedColumns(const PanelLayout& layout, const Encoding& encoding, const Epilogue& epilogue,
                                   const OperandFormats& formats, Isa isa)
    : layout_(layout),
      encoding_(encoding),
      parts_(layout, encoding),
      loops_(loops_for<QuantizedLoops>(isa)),
      format_loops_(loops_for<FormatLoops>(isa)),
      finish_(make_finish(epilogue, isa)),
      has_zeros_(encoding.takes_quantized() && needs_sums(formats.left.value())),
      groups_(formats.left.value().groups()),
      group_lines_(groups_ == 1 ? parts_.depth / 4 : formats.left.value().group / 4),
      decode_(by_column(formats.addend, [&](const ActivationFormat&, float factor) { return epilogue.beta / factor; })),
      encode_(by_column(formats.out,
                        [](const ActivationFormat& out, float factor) { return factor / out.fixed_scale().scale; })) {
  if (formats.out) {
    out_zero_ = static_cast<float>(formats.out->fixed_scale().zero);
    out_top_ = formats.out->top();
    // Bytes that start at 0 are a ReLU already.
    is_rectified_ = finish_.clamps && out_zero_ == 0 && finish_.low == 0;
    finish_.clamps = finish_.clamps && !(is_rectified_ && std::isinf(finish_.high));
  }
}

Packing QuantizedColumns::packing() const {
  const int64_t lines = has_zeros_ ? panel_index(layout_.groups, 0) * groups_ : 0;
  return {.panels = layout_,
          .encoding = encoding_,
          .derived_bytes = lines * kLineFloats * sizeof(float),
          .derived_format = {group_lines_, layout_.groups, layout_.columns, parts_.depth, layout_.column_stride}};
}

void QuantizedColumns::derive(const float* panels, float* sums) const {
  std::vector<float> expanded(expanded_floats());
  for (int64_t panel = 0; panel < panel_index(layout_.groups, 0); ++panel, panels += parts_.panel_floats) {
    if (!expanded.empty()) {
      format_loops_.expand_nibbles(panels, ceil_div(parts_.depth, kNibbleBlock), expanded.data());
    }
    for (int64_t line = 0; line < parts_.depth / 4; line += group_lines_, sums += kLineFloats) {
      format_loops_.sum_bytes((expanded.empty() ? panels : expanded.data()) + line * kLineFloats,
                              lesser(group_lines_, parts_.depth / 4 - line), sums);
    }
  }
}

int64_t QuantizedColumns::panel_index(int64_t group, int64_t column) const {
  return group * ceil_div(layout_.columns, kPanelColumns) + column / kPanelColumns;
}

int64_t QuantizedColumns::expanded_floats() const {
  // The extra line keeps panels from sharing the sets of L1.
  return parts_.format == Format::Int4 ? (round_up(parts_.depth, kNibbleBlock) / 4 + 1) * kLineFloats : 0;
}

int64_t QuantizedColumns::scratch_floats(int64_t columns, bool reads_nibbles) const {
  return ceil_div(columns, kPanelColumns) * (2 * kPanelColumns + (reads_nibbles ? 0 : expanded_floats()));
}

const float* QuantizedColumns::prepare(QuantizedStrip& strip, const Operands& operands, int64_t group, int64_t first,
                                       int64_t columns, bool with_sums, float* scratch) const {
  const EpilogueOperands call(operands);
  const float* const panels = call.right + panel_index(group, first) * parts_.panel_floats;
  const int64_t channel = group * layout_.columns + first, padded = round_up(columns, kPanelColumns);
  float* const expanded = scratch + 2 * padded;
  const bool expands = parts_.format == Format::Int4 && !strip.reads_nibbles;
  for (int64_t i = 0; expands && i < padded / kPanelColumns; ++i) {
    format_loops_.expand_nibbles(panels + i * parts_.panel_floats, ceil_div(parts_.depth, kNibbleBlock),
                                 expanded + i * expanded_floats());
  }
  strip.begin = 0;
  strip.end = columns;
  strip.b = expands ? expanded : panels;
  strip.panel_stride = expands ? expanded_floats() : parts_.panel_floats;
  strip.finish = &finish_;
  strip.groups = groups_;
  strip.sums_stride = groups_ * kLineFloats;
  strip.sums = has_zeros_ && with_sums ? static_cast<const float*>(operands.inputs[EpilogueOperands::kInputs]) +
                                             panel_index(group, first) * strip.sums_stride
                                       : nullptr;
  strip.decode = decode_.empty() ? nullptr : decode_.data() + channel;
  strip.encode = encode_.empty() ? nullptr : encode_.data() + channel;
  strip.out_zero = out_zero_;
  strip.out_top = out_top_;
  strip.is_rectified = is_rectified_;
  return panels;
}

void QuantizedColumns::combine(QuantizedStrip& strip, const Operands& operands, int64_t group, int64_t first,
                               float* scratch) const {
  const EpilogueOperands call(operands);
  const float* const scales = call.right + panel_index(group, first) * parts_.panel_floats + parts_.scales;
  const int64_t channel = group * layout_.columns + first;
  float* const bias = scratch + round_up(strip.end, kPanelColumns);
  loops_.combine(
      {finish_.alpha, 1 / strip.a_gain, offset_unless_null(call.scale, channel), offset_unless_null(call.bias, channel),
       encoding_.is_integer() ? scales : nullptr, parts_.panel_floats, strip.end},
      scratch, bias);
  strip.scale = scratch;
  strip.bias = bias;
}

}  // namespace stillrun::kernels
