#include "ops/rules/products.h"

#include <cmath>

#include "ops/kernels/product/gemm.h"
#include "ops/kernels/product/grouped_gemm.h"
#include "ops/lowering/registry.h"
#include "ops/steps/grouped_product.h"

namespace stillrun::ops {
namespace {

Shape batch_of(const TensorView& matrices) {
  return c10::IntArrayRef(matrices.shape.dims()).slice(0, matrices.rank() - 2);
}

Shape with_matrix(const Shape& batch, int64_t rows, int64_t columns) {
  Dims sizes = batch.dims();
  sizes.append({rows, columns});
  return sizes;
}

TensorView operand(Call& call, size_t index) {
  return call[index].isNone() ? TensorView() : call.builder.read(call.tensor(index));
}

/// `matmul`'s treatment of vectors: a row on the left, a column on the right, and that axis dropped afterwards.
TensorView multiply(Call& call, const TensorView& a, const TensorView& b, const TensorView& bias = {}) {
  require(a.rank() > 0 && b.rank() > 0, kInvalid);
  TensorView result = emit_product(call, a.rank() == 1 ? a.insert(0) : a, b.rank() == 1 ? b.insert(1) : b, bias);
  result = a.rank() == 1 ? result.select(-2, 0) : result;
  return b.rank() == 1 ? result.select(-1, 0) : result;
}

void matmul(Call& call) {
  call.give_contiguous(multiply(call, operand(call, 0), operand(call, 1)));
}

/// `mm`, `bmm` and their forms with an addend take one rank, and do not broadcast.
void require_same_batch(const Call& call, const TensorView& a, const TensorView& b, int64_t rank) {
  require(!call.has("out_dtype"), "it has an out_dtype");
  require(a.rank() == rank && b.rank() == rank && batch_of(a) == batch_of(b), kInvalid);
}

void plain_product(Call& call, int64_t rank) {
  require_same_batch(call, operand(call, 0), operand(call, 1), rank);
  matmul(call);
}

void linear(Call& call) {
  const TensorView weight = operand(call, 1);
  require(weight.rank() == 2, "the weight is not a matrix");
  call.give_contiguous(multiply(call, operand(call, 0), weight.transpose(0, 1), operand(call, 2)));
}

void add_product(Call& call, int64_t rank) {
  const TensorView addend = operand(call, 0);
  const TensorView a = operand(call, 1);
  const TensorView b = operand(call, 2);
  const Epilogue epilogue{to_real(call["alpha"]).toDouble(), to_real(call["beta"]).toDouble()};
  require_same_batch(call, a, b, rank);
  // BLAS does not look at a product that is scaled by 0, nor at such an addend.
  require(std::isnormal(to_float(epilogue.alpha)), "alpha is 0, denormal or not finite");
  const Shape shape = with_matrix(batch_of(a), a.shape[-2], b.shape[-1]);
  const TensorView expanded = addend.expand(shape);
  require(addend.dtype == a.dtype, kMixedDtypes);
  require(epilogue.beta == 0 || std::isnormal(to_float(epilogue.beta)), "beta is denormal or not finite");
  const bool is_bias = epilogue.beta == 1 && addend.shape == Shape{shape[-1]};
  const TensorView result = emit_product(call, a, b, is_bias ? addend : TensorView(),
                                         is_bias || epilogue.beta == 0 ? TensorView() : expanded, epilogue);
  call.op.access[0].written ? call.give_in_place(result) : call.give_contiguous(result);
}

void grouped_product(Call& call) {
  const TensorView rows = call.floats(call[0]), matrices = call.weight(call[1]);
  require(rows.rank() == 2 && matrices.rank() == 3 && call["offs"].isTensor(),
          "it does not group the rows of a matrix");
  require(call["bias"].isNone() && call["out_dtype"].isNone(), "it has a bias or an out_dtype");
  require(call.builder.is_constant(call.tensor(1)), "the weight is not a constant");
  require(!call.blas_only, "the model was compiled with linear='blas'");
  const TensorView ends = call.builder.read(call["offs"].toTensor());
  require(rows.shape[1] == matrices.shape[1] && ends.dtype == c10::kInt && ends.shape == Shape{matrices.shape[0]},
          kInvalid);
  require(rows.shape[1] % 4 == 0 && matrices.shape[2] % 4 == 0, "a row is not a multiple of 16 bytes");
  const TensorView result =
      call.builder.trace.allocate(contiguous_spec(c10::kFloat, {rows.shape[0], matrices.shape[2]}));
  call.builder.emit(GroupedProduct(), {call.builder.unit_along(rows, 1), matrices, call.builder.unit_along(ends, 0)},
                    result);
  call.give_contiguous(result);
}

std::optional<kernels::PanelLayout> panels_of_groups(const c10::FunctionSchema& /*schema*/, const Stack& /*arguments*/,
                                                     size_t input, const at::Tensor& constant) {
  const TensorSpec spec = spec_of(constant);
  return input == 1 && spec.rank() == 3 ? std::optional(kernels::grouped_panels(spec.shape.dims(), spec.strides))
                                        : std::nullopt;
}

template <size_t kInput, bool kTransposed>
std::optional<kernels::PanelLayout> panels_at(const c10::FunctionSchema& /*schema*/, const Stack& /*arguments*/,
                                              size_t input, const at::Tensor& constant) {
  if (input != kInput || constant.dim() != 2) {
    return std::nullopt;
  }
  return panels_of_matrix(TensorView{spec_of(constant)}.transpose(0, kTransposed ? 1 : 0));
}

}  // namespace

std::optional<kernels::PanelLayout> panels_of_matrix(const TensorSpec& right) {
  if (right.shape[1] < kernels::kFewestPanelColumns) {
    return std::nullopt;
  }
  return kernels::PanelLayout::of_matrix(right.shape[0], right.shape[1], right.strides[0], right.strides[1]);
}

TensorView emit_product(Call& call, TensorView left, const TensorView& right, const TensorView& bias,
                        const TensorView& addend, Epilogue epilogue) {
  Builder& builder = call.builder;
  const c10::ScalarType dtype = left.dtype;
  const int64_t rows = left.shape[-2];
  const int64_t depth = left.shape[-1];
  const int64_t columns = right.shape[-1];
  require(dtype == c10::kFloat || dtype == c10::kDouble, "a tensor is neither float32 nor float64");
  require((right.dtype == dtype || (call.is_widened && c10::isReducedFloatingType(right.dtype))) &&
              (!bias.present() || bias.dtype == dtype),
          kMixedDtypes);
  require(right.shape[-2] == depth, kInvalid);
  require(left.numel() > 0 && right.numel() > 0, kEmpty);
  require(!bias.present() || bias.shape == Shape{columns}, "the bias is not a vector with one value for each column");

  const Shape batch = require_value(broadcast(batch_of(left), batch_of(right)), kInvalid);
  const bool packable = is_packable(right, builder.trace);
  const bool blas = call.blas_only || dtype != c10::kFloat || !kernels::beats_blas(columns, depth, packable);
  if (!blas) {
    left = builder.unit_along(left, -1);
  }
  TensorView result = builder.trace.allocate(contiguous_spec(dtype, with_matrix(batch, rows, columns)));
  builder.emit(Product(blas, epilogue),
               {left.expand(with_matrix(batch, rows, depth)), right.expand(with_matrix(batch, depth, columns)),
                TensorView(), bias.present() ? builder.unit_along(bias, 0) : bias,
                addend.present() && !blas ? builder.unit_along(addend, -1) : addend},
               result);
  return result;
}

void add_product_rules(Registry& registry) {
  registry.add({"mm"}, packing([](Call& call) { plain_product(call, 2); }, panels_at<1, false>));
  registry.add({"bmm"}, packing([](Call& call) { plain_product(call, 3); }, nullptr));
  registry.add({"matmul"}, packing(matmul, panels_at<1, false>));
  registry.add({"_grouped_mm"}, packing(grouped_product, panels_of_groups));
  registry.add({"linear"}, packing(linear, panels_at<1, true>));
  registry.add({"addmm", "addmm_"}, packing([](Call& call) { add_product(call, 2); }, panels_at<2, false>));
  registry.add({"baddbmm", "baddbmm_"}, packing([](Call& call) { add_product(call, 3); }, nullptr));
}

}  // namespace stillrun::ops
