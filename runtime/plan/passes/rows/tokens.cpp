#include "runtime/plan/passes/rows/tokens.h"

namespace stillrun::rows {
namespace {

/// -1 if there is none. A size of 0 stands for any.
int64_t find_axis(const TensorView& view, int64_t stride, int64_t size = 0) {
  for (int64_t axis = 0; axis < view.rank(); ++axis) {
    if (view.strides[axis] == stride && view.shape[axis] > 1 && (size == 0 || view.shape[axis] == size)) {
      return axis;
    }
  }
  return -1;
}

/// The value of `offset / stride % size`, if no axis but `own` changes that.
std::optional<int64_t> first_digit(const TensorView& view, int64_t own, int64_t stride, int64_t size) {
  int64_t reach = view.offset % stride;
  for (int64_t axis = 0; axis < view.rank(); ++axis) {
    if (axis == own || view.shape[axis] == 1) {
      continue;
    }
    if (view.strides[axis] < stride) {
      reach += (view.shape[axis] - 1) * view.strides[axis];
    } else if (view.strides[axis] % (stride * size) != 0) {
      return std::nullopt;
    }
  }
  return reach < stride ? std::optional(view.offset / stride % size) : std::nullopt;
}

bool runs_over(const TensorView& view, int64_t axis, int64_t size) {
  return axis >= 0 && view.shape[axis] == size && view.strides[axis] > 0 &&
         first_digit(view, axis, view.strides[axis], size) == 0;
}

}  // namespace

std::optional<TokenAxes> axes_of(const TensorView& view, const TokenLayout& layout) {
  const Batch batch = layout.batch;
  const int64_t text = batch.texts == 1 ? -1 : find_axis(view, layout.text_stride, batch.texts);
  const int64_t place = find_axis(view, layout.place_stride, batch.length);
  const bool is_transposed = batch.texts > 1 && layout.text_stride < layout.place_stride;
  const int64_t both = find_axis(view, is_transposed ? layout.text_stride : layout.place_stride, batch.tokens());
  const TokenAxes axes = place >= 0 ? TokenAxes{text, place, text > place} : TokenAxes{both, both, is_transposed};
  return layout_of(view, axes, batch) == layout ? std::optional(axes) : std::nullopt;
}

std::optional<TokenLayout> layout_of(const TensorView& view, const TokenAxes& axes, Batch batch) {
  if (batch.texts > 1 && axes.text == axes.place) {
    if (!runs_over(view, axes.place, batch.tokens())) {
      return std::nullopt;
    }
    const int64_t stride = view.strides[axes.place];
    return axes.is_transposed ? TokenLayout{batch, stride, stride * batch.texts}
                              : TokenLayout{batch, stride * batch.length, stride};
  }
  if (!runs_over(view, axes.place, batch.length) || (batch.texts > 1 && !runs_over(view, axes.text, batch.texts))) {
    return std::nullopt;
  }
  return TokenLayout{batch, batch.texts == 1 ? 0 : view.strides[axes.text], view.strides[axes.place]};
}

std::optional<std::pair<int64_t, int64_t>> places_of(const TensorView& view, const TokenLayout& layout) {
  const int64_t own = find_axis(view, layout.place_stride), count = own < 0 ? 1 : view.shape[own];
  const std::optional<int64_t> first = first_digit(view, own, layout.place_stride, layout.batch.length);
  if (!first || count >= layout.batch.length || *first + count > layout.batch.length) {
    return std::nullopt;
  }
  return std::pair(*first, count);
}

}  // namespace stillrun::rows
