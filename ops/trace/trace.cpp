#include "ops/trace/trace.h"

#include "ops/tensor/header.h"

namespace stillrun::ops {

BufferId Trace::add(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return static_cast<BufferId>(buffers.size() - 1);
}

TensorView Trace::allocate(const TensorSpec& spec) {
  return {spec, add({Buffer::Kind::Temporary, spec.span_bytes()})};
}

TensorView Trace::fold(const at::Tensor& tensor) {
  const auto bytes = static_cast<int64_t>(tensor.storage().nbytes());
  return {spec_of(tensor), add({Buffer::Kind::Folded, bytes, tensor}), tensor.storage_offset()};
}

std::optional<at::Tensor> Trace::constant(const TensorView& view) const {
  if (!view.present() || !buffer(view).is_constant() || view.step != 0) {
    return std::nullopt;
  }
  return make_header(buffer(view).tensor.storage(), view, view.offset);
}

bool Trace::covers(const TensorView& view) const {
  return view.offset == 0 && view.step == 0 && view.numel() * view.element_bytes() == buffer(view).bytes &&
         view.is_dense();
}

bool Trace::shares_storage(BufferId a, BufferId b) {
  const auto is_argument = [&](BufferId id) {
    return id != kNoBuffer && buffers[id].kind == Buffer::Kind::Argument && buffers[id].tensor.defined();
  };
  if (a == b || !is_argument(a) || !is_argument(b)) {
    return a == b;
  }
  return sharing[std::minmax(a, b)] = share_memory(buffers[a].tensor, buffers[b].tensor);
}

}  // namespace stillrun::ops
