#include "ops/tensor/layout.h"

#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <numeric>

namespace stillrun {
namespace {

/// Positive if TensorIterator puts axis `a` outside axis `b`, negative if inside, 0 if no operand tells.
int compare_axes(const Shape& shape, c10::ArrayRef<Dims> strides, int64_t a, int64_t b) {
  for (const Dims& operand : strides) {
    if (operand[a] == 0 || operand[b] == 0) {
      continue;
    }
    if (operand[a] != operand[b]) {
      return operand[a] > operand[b] ? 1 : -1;
    }
    if (shape[a] > shape[b]) {
      return 1;
    }
  }
  return 0;
}

/// The strides of `operand` over `shape`. Unlike `expand`, it keeps that of an axis that is 1 in both.
Dims broadcast_strides(const TensorSpec& operand, const Shape& shape) {
  Dims strides(shape.rank(), 0);
  for (int64_t i = -operand.rank(); i < 0; ++i) {
    strides[shape.axis(i)] = operand.shape[i] == shape[i] ? operand.stride(i) : 0;
  }
  return strides;
}

/// A run of axes that is contiguous both before and after a relocation.
struct Run {
  int64_t size, old_stride, new_stride;
  int64_t high = 0;  // The highest index that a view reaches.
};

/// Innermost first.
c10::SmallVector<Run, 5> runs(const TensorSpec& home, const TensorSpec& target) {
  c10::SmallVector<Run, 5> result;
  const Dims order = memory_order(home);
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (home.shape[*axis] == 1) {
      continue;
    }
    if (!result.empty() && target.strides[*axis] == result.back().new_stride * result.back().size) {
      result.back().size *= home.shape[*axis];
    } else {
      result.push_back({home.shape[*axis], home.strides[*axis], target.strides[*axis]});
    }
  }
  return result;
}

}  // namespace

Dims identity_order(int64_t rank) {
  Dims order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Dims memory_order(const TensorSpec& spec) {
  Dims order = identity_order(spec.rank());
  std::ranges::sort(order, {}, [&](int64_t axis) { return std::pair(-spec.strides[axis], axis); });
  return order;
}

TensorSpec dense_spec(c10::ScalarType dtype, const Shape& shape, c10::IntArrayRef order) {
  TensorSpec spec{dtype, shape, Dims(shape.rank())};
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    spec.strides[*axis] = stride;
    stride *= std::max<int64_t>(shape[*axis], 1);
  }
  return spec;
}

TensorSpec contiguous_spec(c10::ScalarType dtype, const Shape& shape) {
  return dense_spec(dtype, shape, identity_order(shape.rank()));
}

TensorSpec channels_last_spec(c10::ScalarType dtype, const Shape& shape) {
  Dims order = identity_order(shape.rank());
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return dense_spec(dtype, shape, order);
}

TensorSpec preserved_spec(const TensorSpec& spec) {
  if (spec.is_dense()) {
    return spec;
  }
  const std::vector<int64_t> strides = at::infer_dense_strides(spec.shape.dims(), spec.strides);
  return {spec.dtype, spec.shape, Dims(strides.begin(), strides.end())};
}

TensorSpec pointwise_spec(c10::ScalarType dtype, const Shape& shape, c10::ArrayRef<TensorSpec> operands) {
  const auto all = [&](const auto& test) { return std::ranges::all_of(operands, test); };
  if (all([&](const TensorSpec& x) { return x.shape == shape; })) {
    if (all([](const TensorSpec& x) { return x.is_contiguous(); })) {
      return contiguous_spec(dtype, shape);
    }
    if (shape.rank() == 4 &&
        all([&](const TensorSpec& x) { return same_layout(x, channels_last_spec(dtype, shape)); })) {
      return channels_last_spec(dtype, shape);
    }
    if (all([&](const TensorSpec& x) { return x.is_dense() && x.strides == operands[0].strides; })) {
      return {dtype, shape, operands[0].strides};
    }
  }
  c10::SmallVector<Dims, 4> strides;
  for (const TensorSpec& operand : operands) {
    strides.push_back(broadcast_strides(operand, shape));
  }
  // The comparison is no total order, so the result depends on this being an insertion sort from the innermost axis.
  Dims order = identity_order(shape.rank());
  for (int64_t next = shape.rank() - 2; next >= 0; --next) {
    int64_t moving = next;
    for (int64_t inner = next + 1; inner < shape.rank(); ++inner) {
      const int comparison = compare_axes(shape, strides, order[inner], order[moving]);
      if (comparison < 0) {
        break;
      }
      if (comparison > 0) {
        std::swap(order[inner], order[moving]);
        moving = inner;
      }
    }
  }
  return dense_spec(dtype, shape, order);
}

std::optional<TensorView> reindex(const TensorView& view, const TensorSpec& from, const TensorSpec& to) {
  if (same_layout(from, to)) {
    return view;
  }
  const Dims order = memory_order(to);
  const auto reshaped = view.permute(memory_order(from)).reshape(TensorView{to}.permute(order).shape);
  if (!reshaped) {
    return std::nullopt;
  }
  Dims inverse(order.size());
  for (int64_t i = 0; i < to.rank(); ++i) {
    inverse[order[i]] = i;
  }
  return reshaped->permute(inverse);
}

std::optional<TensorView> relocate(const TensorView& view, const TensorSpec& home, const TensorView& target) {
  TensorView result = view;
  result.buffer = target.buffer;
  result.step += target.step;
  if (same_layout(home, target) || view.numel() == 0) {
    result.offset += target.offset;
    return result;
  }
  if (view.step != 0) {
    return std::nullopt;
  }
  auto axes = runs(home, target);
  result.offset = target.offset;
  for (Run& run : axes) {
    run.high = view.offset / run.old_stride % run.size;
    result.offset += run.high * run.new_stride;
  }
  for (int64_t i = 0; i < view.rank(); ++i) {
    if (view.shape[i] == 1 || view.strides[i] == 0) {
      continue;
    }
    const auto run =
        std::find_if(axes.rbegin(), axes.rend(), [&](const Run& r) { return r.old_stride <= view.strides[i]; });
    if (run == axes.rend() || view.strides[i] % run->old_stride != 0) {
      return std::nullopt;
    }
    const int64_t multiple = view.strides[i] / run->old_stride;
    run->high += multiple * (view.shape[i] - 1);
    if (run->high >= run->size) {
      return std::nullopt;
    }
    result.strides[i] = multiple * run->new_stride;
  }
  return result;
}

}  // namespace stillrun
