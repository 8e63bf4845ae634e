#include "torch_ext/weights.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "runtime/support/checksum.h"
#include "runtime/weights/quantize.h"
#include "runtime/weights/sharing.h"

namespace py = pybind11;

namespace stillrun {
namespace {

using kernels::Encoding;

std::vector<float> floats_of(const std::optional<at::Tensor>& tensor) {
  if (!tensor) {
    return {};
  }
  const at::Tensor floats = tensor->to(c10::kFloat).contiguous();
  return {floats.const_data_ptr<float>(), floats.const_data_ptr<float>() + floats.numel()};
}

void add_quant_spec(py::module_& module) {
  using Optional = std::optional<at::Tensor>;
  const auto make = [](const at::Tensor& weight, int bits, int64_t axis, const std::string& inputs, int64_t group,
                       std::pair<float, float> range, const Optional& factors, const Optional& means,
                       const Optional& scales) {
    using enum kernels::Format;
    using enum Encoding::Inputs;
    const Encoding encoding{.format = bits == 4   ? Int4
                                      : bits == 8 ? Int8
                                                  : Float32,
                            .inputs = inputs == "floats"      ? Floats
                                      : inputs == "quantized" ? Quantized
                                                              : OwnQuantized,
                            .group = group,
                            .low = range.first,
                            .high = range.second};
    return QuantSpec{weight,
                     weight.dim() > 0 ? weight.stride(axis) : 0,
                     {encoding, floats_of(factors), floats_of(means), floats_of(scales)}};
  };
  py::class_<QuantSpec>(module, "QuantSpec")
      .def(py::init(make), py::arg("weight"), py::arg("bits"), py::arg("axis") = 0, py::arg("inputs") = "floats",
           py::arg("group") = 0, py::arg("range") = std::pair(0.0F, 0.0F), py::arg("factors") = py::none(),
           py::arg("means") = py::none(), py::arg("scales") = py::none());
}

/// With the dtype, the sizes and the place of `like`.
at::Tensor view_of(const c10::Storage& storage, const at::Tensor& like) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
                                                             c10::DispatchKeySet(c10::DispatchKey::CPU), like.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return view;
}

/// A tensor on the plain elements, which stay unpacked for as long as its storage lives.
at::Tensor unpacked(Weight& weight, const at::Tensor& like) {
  const Weight::Lease lease = weight.lease();
  const c10::Storage& plain = weight.storage();
  return view_of({c10::Storage::use_byte_size_t(), plain.nbytes(),
                  c10::InefficientStdFunctionContext::makeDataPtr(
                      plain.mutable_data(), [lease](void* /*data*/) {}, c10::kCPU)},
                 like);
}

/// On a storage of its own over the same memory, which `torch._lazy_clone` accepts. `tensor` must outlive it.
at::Tensor borrow(const at::Tensor& tensor) {
  void* data = tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get();
  const c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(),
                             {data, data, c10::detail::deleteNothing, c10::kCPU}, c10::GetCPUAllocator(), true);
  return at::empty({0}, tensor.options()).set_(storage, tensor.storage_offset(), tensor.sizes(), tensor.strides());
}

}  // namespace

void add_weights(py::module_& module) {
  using torch::wrap_pybind_function;
  add_quant_spec(module);
  py::class_<Weight, std::shared_ptr<Weight>>(module, "PackedWeight")
      .def_static("of", [](const at::Tensor& tensor) { return find_weight_on(tensor.storage()); })
      .def("stand_in", [](const Weight& self, const at::Tensor& like) { return view_of(self.storage(), like); })
      .def("unpacked", wrap_pybind_function(unpacked))
      .def("is_rounded", &Weight::is_rounded);
  module.def("borrow", wrap_pybind_function(borrow));
  module.def("checksum", [](const at::Tensor& tensor) {
    // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): another thread may give the tensor another.
    const c10::Storage storage = tensor.storage();
    const py::gil_scoped_release release;
    return checksum(storage.data(), storage.nbytes());
  });
}

}  // namespace stillrun
