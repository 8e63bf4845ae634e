#include "runtime/plan/widening.h"

#include "ops/lowering/formula.h"
#include "ops/steps/aten_call.h"
#include "runtime/program/deep_copy.h"
#include "runtime/program/nesting.h"

namespace stillrun {
namespace {

using ops::require;

/// Each plan keeps its own widened copy of a constant that is not in panels.
constexpr int64_t kMostConstantElements = int64_t{1} << 22;

constexpr const char* kLeftAsItIs = "it is not widened";

/// What these compute depends on the dtype, by more than its rounding.
bool depends_on_dtype(const ops::Operator& op) {
  const std::string_view name = op.name.toUnqualString();
  return name.starts_with("nan_to_num") || name.starts_with("nextafter") || name == "frexp" || name == "copy_" ||
         name == "fill_" || name == "zero_";
}

TensorSpec with_dtype(TensorSpec spec, c10::ScalarType dtype) {
  spec.dtype = dtype;
  return spec;
}

/// The elements in a new temporary of that dtype, laid out as they are.
TensorView converted(ops::Builder& builder, const at::Tensor& tensor, c10::ScalarType dtype) {
  const TensorView view = builder.read(tensor);
  ops::Formula formula(builder, view.shape);
  return formula.store_new(formula.load(view), with_dtype(preserved_spec(view), dtype));
}

class Widener {
 public:
  Widener(ops::Call& call, WeightStore& weights, c10::ScalarType half)
      : call_(call), builder_(call.builder), weights_(weights), half_(half) {}

  /// `to` and `type_as`, between the half and float32.
  void convert(c10::ScalarType dtype) {
    const at::Tensor& self = call_.tensor(0);
    // The rule checks the other arguments and has eager's strides, but its steps are not wanted.
    builder_.attempt([&] {
      call_.op.rule(call_);
      throw ops::Declined(kLeftAsItIs);
    });
    require(!call_.results.empty(), kLeftAsItIs);
    const TensorSpec eager = spec_of(std::exchange(call_.results, {})[0].toTensor());
    const at::Tensor wide = builder_.publish(converted(builder_, is_half(self) ? widen(self) : self, c10::kFloat),
                                             with_dtype(eager, c10::kFloat));
    call_.give(dtype == half_ ? narrow(wide) : wide);
  }

  void compute() {
    ops::Stack arguments;
    for (size_t input = 0; input < call_.arguments.size(); ++input) {
      arguments.push_back(DeepCopy([&](const at::Tensor& tensor) {
        return is_half(tensor) && !kernel_widens(input, tensor) ? widen(tensor) : tensor;
      })(call_[input]));
    }
    const bool gives_floats = call_["dtype"].isInt() && call_["dtype"].toScalarType() == c10::kFloat;
    require(call_["dtype"].isNone() || gives_floats, kLeftAsItIs);
    ops::Call wide{call_.op, builder_, arguments, call_.used, call_.blas_only, /*is_widened=*/true};
    const size_t first_step = builder_.trace.steps.size();
    call_.op.rule(wide);

    for (const c10::IValue& result : wide.results) {
      if (result.isTensor() && result.is(arguments[0])) {
        if (call_.op.access[0].written) {
          write_back(result.toTensor());
        }
        call_.give(call_[0]);
      } else {
        call_.give(gives_floats ? result : DeepCopy([&](const at::Tensor& tensor) {
          // A view of an argument would have to alias it.
          require(builder_.trace.steps.size() > first_step, kLeftAsItIs);
          // One side of a comparison may have been rounded, as by `topk`, and must still equal the other.
          require(tensor.scalar_type() != c10::kBool, kLeftAsItIs);
          return tensor.scalar_type() == c10::kFloat ? narrow(tensor) : tensor;
        })(result));
      }
    }
  }

  bool is_half(const at::Tensor& tensor) const { return tensor.scalar_type() == half_; }

 private:
  /// A weight is in panels, and of a cache only the filled part need be widened.
  bool kernel_widens(size_t input, const at::Tensor& tensor) {
    const ops::Operator& op = call_.op;
    if (op.name == c10::aten::scaled_dot_product_attention) {
      return (input == 1 || input == 2) && tensor.numel() > 0 && !builder_.float32_copy_of(tensor);
    }
    return op.find_panels && builder_.is_constant(tensor) && tensor.numel() > 0 &&
           op.find_panels(*op.schema, call_.arguments, input, tensor);
  }

  at::Tensor widen(const at::Tensor& tensor) {
    if (std::optional<at::Tensor> copy = builder_.float32_copy_of(tensor)) {
      return std::move(*copy);
    }
    if (!builder_.is_constant(tensor)) {
      return builder_.publish(converted(builder_, tensor, c10::kFloat),
                              with_dtype(preserved_spec(spec_of(tensor)), c10::kFloat));
    }
    require(tensor.numel() <= kMostConstantElements, kLeftAsItIs);
    weights_.keep(tensor);
    at::Tensor wide = tensor.to(c10::kFloat);
    builder_.adopt(wide);
    return wide;
  }

  static bool fills_its_storage(const at::Tensor& tensor) {
    return spec_of(tensor).is_dense() && tensor.nbytes() == tensor.storage().nbytes();
  }

  at::Tensor narrow(const at::Tensor& wide) {
    require(fills_its_storage(wide), kLeftAsItIs);
    at::Tensor half = builder_.publish(converted(builder_, wide, half_), with_dtype(spec_of(wide), half_));
    builder_.set_float32_copy(half, wide);
    return half;
  }

  void write_back(const at::Tensor& wide) {
    const at::Tensor& self = call_.tensor(0);
    require(is_half(self) && fills_its_storage(self), kLeftAsItIs);
    call_.give_in_place(converted(builder_, wide, half_));
    call_.results.pop_back();
    builder_.set_float32_copy(self, wide);
  }

  ops::Call& call_;
  ops::Builder& builder_;
  WeightStore& weights_;
  c10::ScalarType half_;
};

bool is_half(c10::ScalarType dtype) {
  return dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

/// The dtype of all the floating tensors of a call, if that is one half.
std::optional<c10::ScalarType> common_half(const ops::Stack& arguments) {
  std::set<c10::ScalarType> dtypes;
  for (const c10::IValue& argument : arguments) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) {
      if ((tensor.is_floating_point() || tensor.is_complex()) && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        dtypes.insert(tensor.scalar_type());
      }
    });
  }
  return dtypes.size() == 1 && is_half(*dtypes.begin()) ? std::optional(*dtypes.begin()) : std::nullopt;
}

/// Of a call that writes to its first argument, only that counts.
bool has_a_float32_copy(ops::Call& call) {
  bool found = false;
  for (const c10::IValue& argument :
       c10::ArrayRef(call.arguments).slice(0, call.op.access[0].written ? 1 : call.arguments.size())) {
    for_each_tensor(argument, [&](const at::Tensor& tensor) { found = found || call.builder.float32_copy_of(tensor); });
  }
  return found;
}

}  // namespace

bool call_in_float32(ops::Call& call, WeightStore& weights) {
  const auto works = [&](c10::function_ref<void()> build) {
    if (call.builder.attempt(build)) {
      call.results.clear();
      return false;
    }
    return true;
  };
  if ((call.op.name == c10::aten::to || call.op.name == c10::aten::type_as) && call[0].isTensor()) {
    const c10::ScalarType from = call.tensor(0).scalar_type();
    const c10::ScalarType to = call.has("other")        ? call["other"].toTensor().scalar_type()
                               : call["dtype"].isNone() ? from
                                                        : call["dtype"].toScalarType();
    const c10::ScalarType half = from == c10::kFloat ? to : from;
    // Beside float32 layers, a model may round on purpose.
    return is_half(half) && (from == c10::kFloat) != (to == c10::kFloat) && !weights.has_float_panels() &&
           works([&] { Widener(call, weights, half).convert(to); });
  }
  const std::optional<c10::ScalarType> half = common_half(call.arguments);
  if (!half || !call.op.schema || depends_on_dtype(call.op)) {
    return false;
  }
  // Our kernels move halves as they are, and widening a whole cache to index it would cost far more.
  const auto as_it_is = [&] {
    const auto first = std::ssize(call.builder.trace.steps);
    call.op.rule(call);
    require(std::none_of(call.builder.trace.steps.begin() + first, call.builder.trace.steps.end(),
                         [](const ops::Step& step) { return step.as<ops::AtenCall>() != nullptr; }),
            kLeftAsItIs);
  };
  return (!has_a_float32_copy(call) && works(as_it_is)) || works([&] { Widener(call, weights, *half).compute(); });
}

}  // namespace stillrun
