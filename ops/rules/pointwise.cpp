// Pointwise operators: float32 in our own fusable programs, and the rest by ATen.

#include "ops/aten/dry_run.h"
#include "ops/aten/emit.h"
#include "ops/lowering/registry.h"
#include "ops/rules/spellings.h"

namespace stillrun::ops {
namespace {

using kernels::Typing;
using Value = Formula::Value;

/// Whether eager computes this call in float32, or on bools alone for a logical operator.
bool is_float32(const Call& call, const Spelling& spelling) {
  // The floating dtype of the tensors with dimensions, of those with none, and of numbers: the first one decides.
  std::array<std::optional<c10::ScalarType>, 3> floating;
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    if (!call[i].isTensor()) {
      if (call[i].isComplexDouble() || spelling.typing == Typing::Logical) {
        return false;
      }
      if (call[i].isDouble() && i < 2 + size_t{spelling.condition == 0}) {
        floating[2] = c10::get_default_dtype_as_scalartype();
      }
      continue;
    }
    const at::Tensor& tensor = call.tensor(i);
    const c10::ScalarType dtype = tensor.scalar_type();
    const bool is_mask = std::cmp_equal(i, spelling.condition) || spelling.typing == Typing::Logical;
    const bool may_convert = spelling.promotes || (spelling.typing == Typing::Float && call.arguments.size() == 1);
    if (is_mask ? dtype != c10::kBool : !element_of(dtype) || (dtype != c10::kFloat && !may_convert)) {
      return false;
    }
    if (c10::isFloatingType(dtype)) {
      const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      auto& widest = floating[is_number ? 2 : tensor.dim() == 0 ? 1 : 0];
      widest = is_number ? c10::get_default_dtype_as_scalartype() : c10::promoteTypes(widest.value_or(dtype), dtype);
    }
  }
  for (const auto& dtype : floating) {
    if (dtype) {
      return dtype == c10::kFloat;
    }
  }
  return spelling.typing == Typing::Logical ||
         (spelling.typing == Typing::Float && c10::get_default_dtype_as_scalartype() == c10::kFloat);
}

/// The shape of a call's result, and the layouts of its operands as eager has them and as they really are.
struct Geometry {
  Shape shape;
  c10::SmallVector<TensorSpec, 3> eager, real;

  /// Eager first copies each operand to `common`, the dtype in which it computes, which can change its strides.
  Geometry(Call& call, std::optional<c10::ScalarType> common, int condition) {
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      require(!call[i].isList(), "an argument is a list");
      if (call[i].isTensor()) {
        const TensorSpec spec = spec_of(call.tensor(i));
        const bool copied = common && spec.dtype != common && !std::cmp_equal(i, condition);
        shape = require_value(broadcast(shape, spec.shape), kInvalid);
        eager.push_back(copied ? preserved_spec(spec) : spec);
        real.push_back(call.builder.read(call.tensor(i)));
      }
    }
    require(!eager.empty(), "no argument is a tensor");
  }
};

void finish(Call& call, const std::string& name, Geometry& geometry, const TensorView& value) {
  if (call.op.access[0].written) {
    return call.give_in_place(value);
  }
  if (name == "masked_fill" || name == "log_sigmoid" || name == "mvlgamma") {
    return call.give_contiguous(value);
  }
  if (name == "hardtanh" || name == "relu6" || name == "nan_to_num") {  // These start from `empty_like`.
    return call.give(value, TensorSpec{value.dtype, geometry.shape, preserved_spec(geometry.eager[0]).strides});
  }
  if (name == "rsub") {
    std::ranges::reverse(geometry.eager);
  }
  call.give(value, pointwise_spec(value.dtype, geometry.shape, geometry.eager));
}

void fused(Call& call, const std::string& name, const Spelling& spelling) {
  const bool logical = spelling.typing == Typing::Logical;
  Geometry geometry(call, logical ? c10::kBool : c10::kFloat, spelling.condition);
  if (spelling.promotes && std::ranges::any_of(c10::ArrayRef(call.arguments).slice(0, spelling.condition == 0 ? 3 : 2),
                                               &c10::IValue::isScalar)) {
    geometry.eager.emplace_back();  // Eager makes the number a tensor, and then lays out the result as for a broadcast.
  }
  Formula formula(call.builder, geometry.shape);
  const Value value = spelling.compute({call, formula});
  const c10::ScalarType dtype = logical || spelling.typing == Typing::Compare ? c10::kBool : c10::kFloat;
  finish(call, name, geometry, formula.store_new(value, pointwise_spec(dtype, geometry.shape, geometry.real)));
}

void by_aten(Call& call, const std::string& name) {
  const AtenOverloads& overloads = find_overloads("aten::" + name, *call.op.schema);
  const c10::ScalarType dtype = probe_dtype(overloads, call.arguments, call.builder);
  Geometry geometry(call, std::nullopt, -1);
  const TensorSpec spec = pointwise_spec(dtype, geometry.shape, geometry.real);
  // Some of these operators are made of others, or convert their operands, and lay out the result in their own ways.
  require(call.op.access[0].written || std::ranges::all_of(geometry.eager, &TensorSpec::is_contiguous) ||
              (geometry.eager.size() == 1 && geometry.eager[0].is_dense() && call[0].isTensor()),
          "it runs in ATen, and an operand is not contiguous");
  finish(call, name, geometry, emit_aten(call.builder, overloads, call.arguments, spec));
}

void pointwise(Call& call, const std::string& name, const std::optional<Spelling>& spelling) {
  // The same names serve numbers, strings and lists, and `where` with one argument is not pointwise.
  require(
      call.op.schema->returns().size() == 1 && call.op.schema->returns()[0].type()->kind() == c10::TypeKind::TensorType,
      "this overload does not return a tensor");
  const bool is_fused =
      spelling && is_float32(call, *spelling) && !call.builder.attempt([&] { fused(call, name, *spelling); });
  if (!is_fused && name == "where" && (call[1].isScalar() || call[2].isScalar())) {  // These have no `out=` form.
    call_within_plan(call, "it is not in float32");
  } else if (!is_fused) {
    by_aten(call, name);
  }
}

/// Registers `name` and its in-place form.
void add(Registry& registry, const std::string& name, const std::optional<Spelling>& spelling) {
  Registry::Entry entry{.tier = spelling ? Tier::Kernel : Tier::Aten,
                        .rule = [name, spelling](Call& call) { pointwise(call, name, spelling); },
                        .takes_numbers = spelling && spelling->promotes && spelling->condition < 0};
  registry.add({name}, entry);
  // A comparison in place keeps the dtype of its tensor, which takes ATen, and ATen takes no run-time number.
  if (spelling && spelling->typing == Typing::Compare) {
    entry.takes_numbers = false;
  }
  registry.add({name.starts_with("__") ? "__i" + name.substr(2) : name + "_"}, entry);
}

void prelu(Call& call) {
  const TensorView x = call.floats(call[0]);
  TensorView slopes = call.floats(call[1]);
  require(x.rank() >= 2, "the input has no dimension for channels");
  require(slopes.rank() == 1 && (slopes.numel() == 1 || slopes.numel() == x.shape[1]),
          "the weight is not a vector of one slope, or of one for each channel");
  while (slopes.rank() < x.rank() - 1) {
    slopes = slopes.insert(1);
  }
  require(call.tensor(0).is_contiguous(), kNotContiguous);
  call.give_contiguous(apply(call.builder, "prelu", {x, slopes}));
}

void glu(Call& call) {
  const TensorView x = call.floats(call[0]);
  const int64_t axis = call[1].toInt();
  const int64_t half = x.shape[axis] / 2;
  require(x.shape[axis] % 2 == 0, kInvalid);
  require(call.tensor(0).is_contiguous(), kNotContiguous);
  const TensorView gate = apply(call.builder, "sigmoid", {x.narrow(axis, half, half)});
  call.give_contiguous(apply(call.builder, "mul", {x.narrow(axis, 0, half), gate}));
}

}  // namespace

void add_pointwise_rules(Registry& registry) {
  for (const std::string& name : pointwise_aten_operators()) {
    add(registry, name, std::nullopt);
  }
  for (const auto& [name, spelling] : spellings()) {
    add(registry, name, spelling);
  }
  add(registry, "floor_divide", std::nullopt);
  registry.add({"prelu"}, {Tier::Kernel, prelu});
  registry.add({"glu"}, {Tier::Kernel, glu});
}

}  // namespace stillrun::ops
