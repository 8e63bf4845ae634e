#pragma once

// Which token of a batch each element of a buffer belongs to.

#include "ops/tensor/tensor_view.h"

namespace stillrun::rows {

/// A batch of texts, each padded to one length.
struct Batch {
  int64_t texts = 1, length = 1;

  int64_t tokens() const { return texts * length; }
  auto operator<=>(const Batch&) const = default;
};

/// The element at offset `i` belongs to place `i / place_stride % length` of text `i / text_stride % texts`.
struct TokenLayout {
  Batch batch;
  int64_t text_stride = 0, place_stride = 0;  ///< The former is 0 for one text.

  bool operator==(const TokenLayout&) const = default;
};

/// The axes of a step that run over the tokens. Both may be one axis. With one text, that has none.
struct TokenAxes {
  int64_t text = -1, place = -1;
  bool is_transposed = false;  ///< They count the texts within the places.

  int64_t outer() const { return text == place ? -1 : is_transposed ? place : text; }
  int64_t inner() const { return is_transposed ? text : place; }
  bool operator==(const TokenAxes&) const = default;
};

/// Nothing unless the view has all the tokens, each at its own index of those axes.
std::optional<TokenAxes> axes_of(const TensorView& view, const TokenLayout& layout);

/// The other way round. Nothing if the view repeats elements along those axes, or mixes tokens along others.
std::optional<TokenLayout> layout_of(const TensorView& view, const TokenAxes& axes, Batch batch);

/// The first place and the number of them, if the view has the same few of each text.
std::optional<std::pair<int64_t, int64_t>> places_of(const TensorView& view, const TokenLayout& layout);

}  // namespace stillrun::rows
