// Operators that move or convert elements.

#include "ops/aten/emit.h"
#include "ops/lowering/formula.h"
#include "ops/lowering/registry.h"

namespace stillrun::ops {
namespace {

using c10::MemoryFormat;

TensorSpec formatted(const TensorSpec& spec, MemoryFormat format) {
  if (format == MemoryFormat::Preserve) {
    return preserved_spec(spec);
  }
  if (format == MemoryFormat::Contiguous) {
    return contiguous_spec(spec.dtype, spec.shape);
  }
  require(spec.rank() == (format == MemoryFormat::ChannelsLast ? 4 : 5), kInvalid);
  return channels_last_spec(spec.dtype, spec.shape);
}

/// The tensor, broadcast and converted to a new temporary.
TensorView convert(Builder& builder, const at::Tensor& tensor, const TensorSpec& spec) {
  const TensorView source = builder.read(tensor);
  if (source.dtype == spec.dtype) {
    return builder.copied(source.expand(spec.shape), spec);
  }
  // A double may be too small for a float32 and still be true.
  const bool rounds = source.dtype == c10::kFloat && spec.dtype == c10::kBFloat16;
  if (element_of(source.dtype) &&
      (spec.dtype == c10::kFloat || rounds || (spec.dtype == c10::kBool && source.dtype != c10::kDouble))) {
    Formula formula(builder, spec.shape);
    const Formula::Value value = formula.load(source);
    return formula.store_new(spec.dtype == c10::kBool ? formula.apply("ne", {value, formula.constant(0)}) : value,
                             spec);
  }
  require(!c10::isComplexType(source.dtype), "it converts from a complex dtype");
  require(source.shape == spec.shape, "it both broadcasts and converts to a dtype other than float32");
  require(!tensor.unsafeGetTensorImpl()->is_wrapped_number(), "it converts a number to a dtype other than float32");
  return emit_cast(builder, source, spec);
}

void give_copy(Call& call, c10::ScalarType dtype, MemoryFormat format) {
  TensorSpec eager = formatted(spec_of(call.tensor(0)), format);
  eager.dtype = dtype;
  call.give(convert(call.builder, call.tensor(0), eager), eager);
}

MemoryFormat format_or_preserve(const c10::IValue& format) {
  return format.isNone() ? MemoryFormat::Preserve : format.toMemoryFormat();
}

void clone(Call& call) {
  give_copy(call, call.tensor(0).scalar_type(), format_or_preserve(call[1]));
}

void contiguous(Call& call) {
  const MemoryFormat format = call[1].toMemoryFormat();
  require(format != MemoryFormat::Preserve, "the memory format is preserve_format");
  call.tensor(0).is_contiguous(format) ? call.give(call[0]) : give_copy(call, call.tensor(0).scalar_type(), format);
}

void to(Call& call) {
  const at::Tensor& self = call.tensor(0);
  require(call["device"].isNone() || call["device"].toDevice() == c10::Device(c10::kCPU),
          "the device is not plain 'cpu'");
  require(call["layout"].isNone() || call["layout"].toLayout() == c10::kStrided, "the layout is not strided");
  require(call["pin_memory"].isNone() || !call["pin_memory"].toBool(), "it pins memory");
  const c10::ScalarType dtype = call.has("other")        ? call["other"].toTensor().scalar_type()
                                : call["dtype"].isNone() ? self.scalar_type()
                                                         : call["dtype"].toScalarType();
  const MemoryFormat format = format_or_preserve(call["memory_format"]);
  const bool forced = call.has("copy") && call["copy"].toBool();
  if (!forced && dtype == self.scalar_type() &&
      (format == MemoryFormat::Preserve || format == self.suggest_memory_format())) {
    return call.give(call[0]);
  }
  give_copy(call, dtype, format);
}

void copy_(Call& call) {
  call.give_in_place(convert(call.builder, call.tensor(1), preserved_spec(spec_of(call.tensor(0)))));
}

/// A new temporary like `spec` that holds one number.
TensorView filled(Builder& builder, const c10::Scalar& number, const TensorSpec& spec) {
  return builder.copied(builder.trace.fold(to_tensor(number, spec.dtype)).expand(spec.shape), spec);
}

void fill_(Call& call) {
  const TensorSpec spec = preserved_spec(spec_of(call.tensor(0)));
  if (call["value"].isTensor()) {
    const at::Tensor& value = call["value"].toTensor();
    require(value.dim() == 0, kInvalid);
    require(value.scalar_type() == spec.dtype, "the value is a tensor of another dtype");
    return copy_(call);
  }
  call.give_in_place(filled(call.builder, call.has("value") ? call["value"].toScalar() : 0, spec));
}

/// Copies each piece to its slice along `axis`. Equally spaced pieces of one buffer, as a loop leaves, go in one step.
void copy_pieces(Builder& builder, c10::ArrayRef<TensorView> pieces, int64_t axis, const TensorView& whole) {
  constexpr size_t kMaxCopies = 2048;
  const size_t first_step = builder.trace.steps.size();
  int64_t start = 0;
  for (size_t i = 0; i < pieces.size();) {
    const TensorView& run = pieces[i];
    const int64_t gap = i + 1 < pieces.size() ? pieces[i + 1].offset - run.offset : 0;
    int64_t count = 1;
    for (TensorView next = run; gap > 0 && i + count < pieces.size(); ++count) {
      next.offset += gap;
      if (!(next == pieces[i + count])) {
        break;
      }
    }
    const int64_t length = run.shape[axis];
    builder.copy(run.insert(axis, count, gap),
                 whole.narrow(axis, start, length).insert(axis, count, length * whole.strides[axis]));
    require(builder.trace.steps.size() - first_step <= kMaxCopies, "it joins more than 2048 separate tensors");
    start += count * length;
    i += count;
  }
}

void join(Call& call, bool stacked) {
  require(call[0].isTensorList() && call[1].isInt(), kOtherOverload);
  std::vector<at::Tensor> tensors = call[0].toTensorVector();
  require(!tensors.empty(), kInvalid);
  const c10::ScalarType dtype = tensors[0].scalar_type();
  // Eager stacks along any axis but a new last one by a `cat` whose axis it then splits.
  const bool splits = stacked && call[1].toInt() != -1 && call[1].toInt() != tensors[0].dim();
  std::optional<MemoryFormat> format;
  std::vector<TensorView> pieces;
  for (at::Tensor& tensor : tensors) {
    require(tensor.scalar_type() == dtype, kMixedDtypes);
    const at::Tensor joined = stacked && !splits ? tensor.unsqueeze(-1) : tensor;
    format =
        !format || format == joined.suggest_memory_format() ? joined.suggest_memory_format() : MemoryFormat::Contiguous;
    if (stacked) {
      decline_if_refused([&] { tensor = tensor.unsqueeze(call[1].toInt()); });
    }
    if (tensor.dim() != 1 || tensor.numel() != 0) {  // `cat` skips these, whatever the other shapes.
      pieces.push_back(call.builder.read(tensor));
    }
  }
  require(!pieces.empty(), kEmpty);
  const int64_t axis = pieces[0].shape.axis(call[1].toInt());
  Dims sizes = pieces[0].shape.dims();
  sizes[axis] = 0;
  for (const TensorView& piece : pieces) {
    require(piece.rank() == std::ssize(sizes) && piece.narrow(axis, 0, sizes[axis]).shape == sizes, kInvalid);
    sizes[axis] += piece.shape[axis];
  }
  Dims joined = sizes;
  if (splits) {
    joined[axis + 1] *= joined[axis];
    joined.erase(joined.begin() + axis);
  }
  TensorSpec eager = formatted({dtype, joined}, format.value());
  if (splits) {
    eager = TensorView{eager}.reshape(sizes).value();
  }
  const bool images = eager.rank() >= 3 && std::ranges::all_of(pieces, [](const TensorView& piece) {
                        return piece.shape[1] > 1 && piece.is_unit(1) && !piece.is_contiguous();
                      });
  const TensorView whole = call.builder.trace.allocate(images ? channels_last_spec(dtype, sizes) : eager);
  copy_pieces(call.builder, pieces, axis, whole);
  call.give(whole, eager);
}

}  // namespace

void add_copy_rules(Registry& registry) {
  registry.add({"clone"}, {Tier::Kernel, clone});
  registry.add({"contiguous"}, {Tier::Kernel, contiguous});
  registry.add({"to", "type_as"}, {Tier::Kernel, to});
  registry.add({"copy_"}, {Tier::Kernel, copy_});
  registry.add({"fill_", "zero_"}, {Tier::Kernel, fill_});
  registry.add({"cat", "concat", "concatenate"}, {Tier::Kernel, [](Call& call) { join(call, /*stacked=*/false); }});
  registry.add({"stack"}, {Tier::Kernel, [](Call& call) { join(call, /*stacked=*/true); }});
}

}  // namespace stillrun::ops
