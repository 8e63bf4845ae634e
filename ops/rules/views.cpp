// Operators that look at no element. ATen's own run on hollow tensors, with eager's strides and eager's checks.

#include <ATen/InferSize.h>

#include "ops/lowering/registry.h"

namespace stillrun::ops {
namespace {

/// A view if eager's strides allow one, and else a copy.
void reshape_to(Call& call, const Shape& shape) {
  const at::Tensor& self = call.tensor(0);
  require(shape.numel() == self.numel(), kInvalid);
  if (const auto view = TensorView{spec_of(self)}.reshape(shape)) {
    return call.give(make_header(self.storage(), *view, self.storage_offset()));
  }
  const TensorView copy =
      call.builder.copied(call.builder.read(self), contiguous_spec(self.scalar_type(), self.sizes()));
  call.give_contiguous(copy.reshape(shape).value());
}

void reshape(Call& call) {
  Dims sizes;
  decline_if_refused([&] { sizes = at::infer_size_dv(call[1].toDimVector(), call.tensor(0).numel()); });
  reshape_to(call, sizes);
}

void flatten(Call& call) {
  const Shape shape = call.tensor(0).sizes();
  require(shape.rank() > 0, "the input has no dimensions");
  const int64_t first = shape.axis(call[1].toInt());
  const int64_t last = shape.axis(call[2].toInt());
  if (first >= last) {
    require(first == last, kInvalid);
    return call.give(call[0]);
  }
  Dims sizes = shape.dims();
  sizes[first] = Shape(c10::IntArrayRef(sizes).slice(first, last - first + 1)).numel();
  sizes.erase(sizes.begin() + first + 1, sizes.begin() + last + 1);
  reshape_to(call, sizes);
}

/// For views with an overload that takes a position as a tensor, and would read it.
void view_by_numbers(Call& call) {
  require(std::none_of(call.arguments.begin() + 1, call.arguments.end(), std::mem_fn(&c10::IValue::isTensor)),
          "a position is given as a tensor");
  call.replay();
}

void view_by_sizes(Call& call) {
  require(call[1].isList(), "it views the elements as another dtype");
  call.replay();
}

void dropout(Call& call) {
  const double p = call[1].toDouble();
  require(p >= 0 && p <= 1, kInvalid);
  require(p == 0 || !call[2].toBool(), "it drops elements at random, as in training mode");
  call.give(call[0]);
}

/// A tensor that takes its shape or dtype from another is a constant of the plan.
void make_like(Call& call) {
  constexpr int64_t kMaxElements = 1 << 20;
  const at::Tensor& self = call.tensor(0);
  const Shape shape = call.has("size") ? Shape(call["size"].toDimVector()) : Shape(self.sizes());
  require(shape.numel() <= kMaxElements, "it makes more than 1048576 elements, too many to keep as a constant");
  call.replay();
  const at::Tensor& result = call.results[0].toTensor();
  require(is_plain(result), "its result is not a dense tensor on the CPU");
  call.builder.adopt(result);
}

}  // namespace

void add_view_rules(Registry& registry) {
  registry.add({"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "element_size",
                "prim::dtype", "prim::device", "prim::layout", "prim::shape", "prim::is_cuda", "prim::is_cpu",
                "prim::is_nested", "prim::is_sparse", "prim::is_quantized", "prim::is_meta"},
               dataless());
  registry.add(
      {"alias",     "detach",       "t",       "transpose", "swapaxes",     "swapdims",  "permute",          "movedim",
       "mT",        "numpy_T",      "select",  "slice",     "squeeze",      "unsqueeze", "unflatten",        "expand",
       "expand_as", "broadcast_to", "view_as", "chunk",     "unsafe_chunk", "split",     "split_with_sizes", "unbind",
       "unfold",    "diagonal"},
      dataless());
  registry.add({"narrow", "tensor_split"}, {Tier::Planning, view_by_numbers});
  registry.add({"view", "_unsafe_view"}, {Tier::Planning, view_by_sizes});
  registry.add({"reshape"}, {Tier::Planning, reshape});
  registry.add({"reshape_as"}, {Tier::Planning, [](Call& call) { reshape_to(call, call.tensor(1).sizes()); }});
  registry.add({"flatten"}, {Tier::Planning, flatten});
  registry.add({"dropout", "dropout_", "feature_dropout", "feature_dropout_", "alpha_dropout"},
               {Tier::Planning, dropout});
  registry.add({"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"},
               {Tier::Planning, make_like});
}

}  // namespace stillrun::ops
