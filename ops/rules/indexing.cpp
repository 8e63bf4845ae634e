// Operators that pick elements at positions which are known while planning, as those of an attention mask are.

#include <ATen/ops/empty_strided.h>

#include "ops/aten/emit.h"
#include "ops/registry.h"

namespace stillrun::ops {
namespace {

/// Planning runs the operator once on a stand-in with memory, so a large source is left to the fallback.
constexpr int64_t kMaxSourceBytes = int64_t{16} << 20;

void pick(Call& call) {
  const TensorSpec source = spec_of(call.tensor(0));
  require(source.span_bytes() <= kMaxSourceBytes, "the indexed tensor is larger than 16 MiB");
  require(source.numel() > 0, kEmpty);
  const auto require_known = [&](const c10::IValue& value) {
    require(!value.isTensor() || (is_plain(value.toTensor()) && call.builder.is_constant(value.toTensor())),
            "the positions depend on the data, not on shapes and constants alone");
  };
  for (const c10::IValue& argument : c10::ArrayRef(call.arguments).slice(1)) {
    std::ranges::for_each(argument.isList() ? argument.toListRef() : c10::ArrayRef(argument), require_known);
  }
  const AtenOverloads& overloads = find_overloads(call.op.name.toQualString(), *call.op.schema);

  // That run checks the positions, and gives eager's sizes and strides.
  Stack trial = call.arguments;
  trial[0] = at::empty_strided(source.shape.dims(), source.strides, source.dtype).zero_();
  decline_if_refused([&] { call.op.run(trial); });
  const TensorSpec result = spec_of(trial[0].toTensor());
  require(result.is_dense(), "its result has gaps in memory");
  call.give(emit_aten(call.builder, overloads, call.arguments, result), result);
}

}  // namespace

void add_indexing_rules(Registry& registry) {
  registry.add({"index", "index_select", "gather"}, {Tier::Aten, pick});
}

}  // namespace stillrun::ops
