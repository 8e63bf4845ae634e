#pragma once

// How a weight lies in its panels, in each format.
//
// A panel is a run of 64-byte lines. Each line has a word of four bytes for each of the 16 columns, and a word holds
// 1, 2, 4 or 8 steps of the depth. Each tap of a filter starts a new word. The lines of an integer format are followed
// by those of its scales and its shifts, and the last panel by the factors.

#include <cstdint>

#include "ops/kernels/panels.h"

namespace stillrun::kernels {

enum class Format : uint8_t {
  Float32,
  BFloat16,
  Float16,
  Int8,  ///< `byte * scale`.

  /// `(nibble * step + base) * scale`, where the bracket is a signed byte, so the tile of Int8 serves. A run of the
  /// depth has its own step and base. Two runs take a line of [step, base, step, base], and then eight lines in which
  /// the low nibbles are four steps of the depth and the high ones the next four.
  Int4,
};

constexpr int64_t kNibbleRun = 32;
constexpr int64_t kNibbleBlock = 2 * kNibbleRun, kNibbleBlockLines = 9;

/// The most steps in a word. A panel's depth is padded to whole multiples.
constexpr int64_t kDepthUnit = 8;

/// So many products of two bytes fit 32 bits, whatever their values.
constexpr int64_t kLongestSum = 65536;

struct Encoding {
  /// What an integer weight is multiplied by.
  enum class Inputs : uint8_t {
    Floats,
    Quantized,     ///< Of 8 bits, or of 7 where 8 would be slower.
    OwnQuantized,  ///< The model came with activations of 8 bits. They keep all 8, and the range if there is one.
  };

  Format format = Format::Float32;
  Inputs inputs = Inputs::Floats;

  /// The steps of the depth that share a scale: of the quantized activations, at most, or of the weight if the inputs
  /// are floats. It is a multiple of `kNibbleRun`, or 0 for the whole depth.
  int64_t group = 0;

  /// Each input is multiplied by a factor before it is quantized, and its weights have been divided by that.
  bool is_smoothed = false;

  /// The inputs that calibration saw, after smoothing. Both are 0 if it is not known.
  float low = 0, high = 0;

  bool is_integer() const { return format == Format::Int8 || format == Format::Int4; }
  bool takes_quantized() const { return is_integer() && inputs != Inputs::Floats; }
  bool has_range() const { return low < high; }

  bool operator==(const Encoding&) const = default;
};

/// As `explain` and files spell it.
const char* name(Format format);

/// Whether kernels can read a weight of that layout in that encoding.
bool is_valid(const PanelLayout& layout, const Encoding& encoding);

/// The sizes and offsets of an encoded weight, in floats.
struct PanelParts {
  PanelParts(const PanelLayout& layout, const Encoding& encoding);

  /// The lines before step `k` of the depth.
  int64_t lines(int64_t k) const;

  Format format;
  int64_t tap_depth, depth;  ///< With the padding of each tap.
  int64_t group;             ///< That of the encoding, or the whole depth.
  int64_t scale_depth;       ///< The steps that a line of scales serves.

  // In each panel.
  int64_t scales;
  int64_t shifts;  ///< What rounding took from the mean of each column's result.

  int64_t panel_floats, group_floats;  ///< The latter is for a group of the layout.
  int64_t factors;                     ///< One for each input of each group of the layout.
  int64_t floats;
};

}  // namespace stillrun::kernels
