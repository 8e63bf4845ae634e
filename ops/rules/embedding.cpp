#include <ATen/ops/arange.h>

#include "ops/lowering/registry.h"
#include "ops/steps/gather.h"

namespace stillrun::ops {
namespace {

using Kind = kernels::Gather::Kind;

TensorView table_of(Call& call) {
  TensorView table = call.weight(call[0]);
  require(table.rank() == 2, kInvalid);
  require(table.is_unit(1), "the table's rows are not contiguous");
  return table;
}

/// Indices as one contiguous row.
TensorView row_of(Call& call, size_t argument) {
  const TensorView indices = call.builder.read(call.tensor(argument));
  require(indices.dtype == c10::kLong || indices.dtype == c10::kInt, "the indices are neither int64 nor int32");
  require(indices.numel() > 0, kEmpty);
  return call.builder.unit_along(call.builder.reshaped(indices, {indices.numel()}), 0);
}

void embedding(Call& call) {
  const TensorView table = table_of(call);
  const TensorView indices = row_of(call, 1);
  const TensorView rows = call.builder.trace.allocate(contiguous_spec(c10::kFloat, {indices.numel(), table.shape[1]}));
  call.builder.emit(Gather(Kind::Sum, 1), {table, indices, TensorView()}, rows);
  Dims sizes = spec_of(call.tensor(1)).shape.dims();
  sizes.push_back(table.shape[1]);
  call.give_contiguous(rows.reshape(sizes).value());
}

/// The size of each bag if the starts are constant and evenly spaced, as for a 2-D input, and else 0.
int64_t even_bag_size(const Trace& trace, const TensorView& starts, int64_t indices) {
  const std::optional<at::Tensor> known = trace.constant(starts);
  const int64_t size = indices / starts.numel();
  return known && size * starts.numel() == indices && known->equal(at::arange(0, indices, size, starts.dtype)) ? size
                                                                                                               : 0;
}

void embedding_bag(Call& call) {
  const int64_t mode = call["mode"].toInt();
  require(mode == 0 || mode == 1, "the mode is neither 'sum' nor 'mean'");
  require(call["per_sample_weights"].isNone(), "it has per_sample_weights");
  require(call["padding_idx"].isNone(), "it has a padding_idx");
  require(!call["include_last_offset"].toBool(), "it has include_last_offset");
  require(call.tensor(1).dim() == 1 && call.tensor(2).dim() == 1, "the indices or the offsets are not a vector");
  require(std::ranges::count(call.used.slice(1), true) == 0, "the model reads a result that serves the backward pass");
  const TensorView table = table_of(call);
  const TensorView indices = row_of(call, 1);
  const TensorView starts = row_of(call, 2);
  require(starts.dtype == indices.dtype, "the indices and the offsets differ in dtype");
  const int64_t bag_size = even_bag_size(call.builder.trace, starts, indices.numel());
  const TensorView bags = call.builder.trace.allocate(contiguous_spec(c10::kFloat, {starts.numel(), table.shape[1]}));
  call.builder.emit(Gather(mode == 0 ? Kind::Sum : Kind::Mean, bag_size),
                    {table, indices, bag_size == 0 ? starts : TensorView()}, bags);
  call.give_contiguous(bags);
  call.results.resize(call.used.size());
}

std::optional<kernels::PanelLayout> panels(const c10::FunctionSchema& /*schema*/, const Stack& /*arguments*/,
                                           size_t input, const at::Tensor& table) {
  if (input != 0 || table.dim() != 2) {
    return std::nullopt;
  }
  return kernels::PanelLayout::of_matrix(table.size(1), table.size(0), table.stride(1), table.stride(0));
}

}  // namespace

void add_embedding_rules(Registry& registry) {
  registry.add({"embedding"}, packing(embedding, panels));
  registry.add({"embedding_bag"}, {Tier::Kernel, embedding_bag});
}

}  // namespace stillrun::ops
