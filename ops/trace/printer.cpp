#include <ostream>
#include <set>

#include "ops/trace/trace.h"

namespace stillrun::ops {
namespace {

/// Such as `%2+4:float32[3, 8]/[16, 1]`. An offset that moves with a loop reads `+4+8t`.
void print(std::ostream& out, const TensorView& view) {
  if (!view.present()) {
    out << '-';
    return;
  }
  out << '%' << view.buffer << std::showpos;
  if (view.offset != 0) {
    out << view.offset;
  }
  if (view.step != 0) {
    out << view.step << 't';
  }
  out << std::noshowpos << ':' << c10::getDtypeNames(view.dtype).first << view.shape;
  if (!view.is_contiguous()) {
    out << '/' << c10::IntArrayRef(view.strides);
  }
}

const char* name_of(Buffer::Kind kind) {
  constexpr std::array kNames{"temporary", "result", "argument", "weight", "folded"};
  return kNames.at(static_cast<size_t>(kind));
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Trace& trace) {
  std::set<BufferId> used;
  for (const Step& step : trace.steps) {
    for (const TensorView* view : step.views()) {
      used.insert(view->buffer);
    }
  }
  for (BufferId id = 0; id < std::ssize(trace.buffers); ++id) {
    if (const Buffer& buffer = trace.buffers[id]; used.contains(id)) {
      out << '%' << id << ": " << name_of(buffer.kind) << ", " << buffer.bytes << " bytes"
          << (buffer.overwritten ? ", overwritten\n" : "\n");
    }
  }
  for (const Step& step : trace.steps) {
    out << &step - trace.steps.data() << ": " << step.work->kind();
    step.work->print(out);
    for (const TensorView& view : step.inputs) {
      print(out << ' ', view);
    }
    for (const TensorView& view : step.outputs) {
      print(out << (step.overwrites ? " => " : " -> "), view);
    }
    out << '\n';
  }
  return out;
}

}  // namespace stillrun::ops
