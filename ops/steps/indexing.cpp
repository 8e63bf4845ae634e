#include "ops/steps/indexing.h"

#include <ostream>

namespace stillrun::ops {
namespace {

const TensorView& moved_by(const Step& step) {
  return step.inputs[Indexing::kSource].present() ? step.inputs[Indexing::kSource] : step.outputs[0];
}

}  // namespace

bool Indexing::operands_fit(const Step& step) const {
  if (!step.has_inputs(kFirstIndex + indexed_axes.size()) || step.inputs[kSource].present() == (mode == Mode::Read)) {
    return false;
  }
  const TensorView &table = step.inputs[kTable], &moved = moved_by(step), &out = step.outputs[0];
  bool fit = std::ssize(table_axes) == moved.rank() && moved.dtype == table.dtype && out.dtype == table.dtype &&
             (mode == Mode::Read || out.shape == table.shape) && (mode != Mode::Add || table.dtype == c10::kFloat);
  for (int64_t axis = 0; fit && axis < moved.rank(); ++axis) {
    fit = table_axes[axis] < 0 || moved.shape[axis] <= table.shape[table_axes[axis]];
  }
  return fit && std::all_of(step.inputs.begin() + kFirstIndex, step.inputs.end(), [&](const TensorView& index) {
           return index.shape == moved.shape && (index.dtype == c10::kLong || index.dtype == c10::kInt);
         });
}

void Indexing::print(std::ostream& out) const {
  out << (mode == Mode::Read    ? " read"
          : mode == Mode::Write ? " write"
                                : " add")
      << " axes=" << c10::IntArrayRef(indexed_axes);
}

kernels::KernelPtr Indexing::lower(const Step& step, Lowering& lowering) const {
  const TensorView &table = step.inputs[kTable], &moved = moved_by(step);
  kernels::Indexing work{.mode = mode,
                         .convention = convention,
                         .element_bytes = static_cast<int>(table.element_bytes()),
                         .sizes = moved.shape.dims(),
                         .dense_strides = moved.strides,
                         .table_axes = table_axes,
                         .table_sizes = table.shape.dims(),
                         .table_strides = table.strides,
                         .new_table_strides = step.outputs[0].strides};
  for (size_t i = 0; i < indexed_axes.size(); ++i) {
    const TensorView& index = step.inputs[kFirstIndex + i];
    work.indices.push_back({index.strides, index.dtype == c10::kInt, indexed_axes[i]});
  }
  return make_kernel(work, lowering.target);
}

}  // namespace stillrun::ops
