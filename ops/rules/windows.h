// What the rules for convolution and pooling share. Their results lie channels-last, whatever eager's layout.
#pragma once

#include "ops/lowering/call.h"
#include "ops/steps/sliding.h"

namespace stillrun::ops {

/// The window along depth, y and x. An operator of fewer dimensions has the default along the first ones.
struct Windows {
  using Triple = std::array<int64_t, 3>;

  Triple size{1, 1, 1}, stride{1, 1, 1}, dilation{1, 1, 1}, padding{0, 0, 0};

  Sliding along(int y, int x) const {
    return {{size[y], size[x]}, {stride[y], stride[x]}, {dilation[y], dilation[x]}, {padding[y], padding[x]}};
  }
};

/// An argument with a value for each dimension, none below `least`, which is also the value for a missing dimension.
Windows::Triple triple_of(const c10::IValue& argument, int64_t dimensions, int64_t least);

/// A batch of signals or of images is a batch of volumes with size 1 along the first axes.
TensorView as_volumes(const TensorView& view, int64_t dimensions);

/// Declines if the window is larger than the padded input. `axis` is one of a `Windows`.
int64_t count_outputs(const Windows& windows, int axis, int64_t inputs, bool rounds_up = false);

/// Volumes whose depth lies evenly within their batch, as a batch of images.
std::optional<TensorView> as_images(const TensorView& volumes);

bool is_channels_last(const at::Tensor& tensor, int64_t dimensions);

void give_volumes(Call& call, TensorView volumes, int64_t dimensions, bool channels_last);

}  // namespace stillrun::ops
