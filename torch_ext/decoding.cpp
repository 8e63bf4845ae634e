#include "torch_ext/decoding.h"

#include <ATen/EmptyTensor.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>

namespace py = pybind11;

namespace stillrun {

namespace {

/// Rows of `capacity`, with zeros after the first `length` of the mask's. With no mask, those are ones.
at::Tensor padded_mask(const std::optional<at::Tensor>& given, int64_t rows, int64_t length, int64_t capacity) {
  const std::optional<at::Tensor> mask = !given || given->scalar_type() == at::kLong ? given : given->to(at::kLong);
  TORCH_CHECK(length <= capacity && (!mask || (mask->dim() == 2 && mask->size(0) == rows && mask->size(1) >= length)));
  at::Tensor padded = at::detail::empty_cpu({rows, capacity}, at::kLong);
  const int64_t* const from = mask ? mask->const_data_ptr<int64_t>() : nullptr;
  const int64_t row_stride = mask ? mask->stride(0) : 0, stride = mask ? mask->stride(1) : 0;
  auto* to = padded.mutable_data_ptr<int64_t>();
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < capacity; ++i) {
      *to++ = i >= length ? 0 : from ? from[row * row_stride + i * stride] : 1;
    }
  }
  return padded;
}

}  // namespace

void add_decoding(py::module_& module) {
  module.def("are_unshared", [](const py::list& views, int64_t known_holders) {
    return std::all_of(views.begin(), views.end(), [&](py::handle view) {
      return view.ref_count() <= known_holders && THPVariable_Unpack(view.ptr()).use_count() == 1;
    });
  });
  module.def("number", [](int64_t value) {
    at::Tensor number = at::detail::empty_cpu({}, at::kLong);
    *number.mutable_data_ptr<int64_t>() = value;
    return number;
  });
  module.def("padded_mask", padded_mask);
  module.def("lengthen", [](const py::list& views, int64_t axis, int64_t length) {
    for (const py::handle view : views) {
      THPVariable_Unpack(view.ptr()).unsafeGetTensorImpl()->set_size(axis, length);
    }
  });
}

}  // namespace stillrun
