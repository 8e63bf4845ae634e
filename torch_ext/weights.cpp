#include "torch_ext/weights.h"

#include <ATen/core/class_type.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace py = pybind11;

namespace stillrun {
namespace {

using kernels::Encoding;

void collect(const c10::IValue& value, const std::string& path,
             std::vector<std::pair<std::string, at::Tensor>>& found) {
  if (value.isTensor() && value.toTensor().has_storage()) {
    found.emplace_back(path, value.toTensor());
  } else if (value.isModule()) {
    const c10::ivalue::Object& module = value.toObjectRef();
    for (size_t slot = 0; slot < module.slots().size(); ++slot) {
      collect(module.getSlot(slot), (path.empty() ? "" : path + ".") + module.type()->getAttributeName(slot), found);
    }
  }
}

std::vector<float> floats_of(const std::optional<at::Tensor>& tensor) {
  if (!tensor) {
    return {};
  }
  const at::Tensor floats = tensor->to(c10::kFloat).contiguous();
  return {floats.const_data_ptr<float>(), floats.const_data_ptr<float>() + floats.numel()};
}

}  // namespace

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

std::shared_ptr<Engine> quantized(const Engine& engine, const Settings& settings, std::span<const QuantSpec> specs) {
  std::shared_ptr<Engine> result;
  engine.with_program([&](const Program& program, const WeightStore& /*weights*/) {
    result = std::make_shared<Engine>(program, with_settings(engine.options(), settings), specs);
  });
  return result;
}

std::vector<std::pair<std::string, at::Tensor>> named_tensors(const Engine& engine) {
  std::vector<std::pair<std::string, at::Tensor>> found;
  engine.with_program(
      [&](const Program& program, const WeightStore& /*weights*/) { collect(program.root, "", found); });
  return found;
}

}  // namespace stillrun
