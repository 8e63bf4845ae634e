#include "torch_ext/builder.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "runtime/program/builder.h"
#include "runtime/program/text.h"
#include "runtime/torchscript/torchscript.h"

namespace py = pybind11;

template <>
struct py::detail::type_caster<stillrun::Values> : list_caster<stillrun::Values, stillrun::ValueId> {};

namespace stillrun {
namespace {

void add_attribute(ProgramBuilder& self, const std::string& name, const py::object& value, const std::string& type) {
  const c10::IValue held =
      type.empty() ? torch::jit::toIValue(value, c10::AnyType::get()) : torch::jit::toIValue(value, parse_type(type));
  self.add_attribute(name, type.empty() ? c10::unshapedType(held.type()) : parse_type(type), held);
}

template <class Result, class... Parameters>
auto wrap_method(Result (ProgramBuilder::*method)(Parameters...)) {
  return torch::wrap_pybind_function(
      [method](ProgramBuilder& self, Parameters... arguments) { return (self.*method)(std::move(arguments)...); });
}

}  // namespace

void add_builder(py::module_& module) {
  using torch::wrap_pybind_function;
  py::class_<Program>(module, "Program")
      .def_static("of_module", wrap_pybind_function(
                                   [](const torch::jit::Module& source) { return import_script(object_of(source)); }))
      .def_static("of_function", wrap_pybind_function([](const torch::jit::StrongFunctionPtr& source) {
                    return import_script(module_calling(*source.function_));
                  }))
      .def("__str__", [](const Program& program) {
        std::vector<at::Tensor> tensors;
        return to_text(program, tensors);
      });
  py::class_<ProgramBuilder>(module, "ProgramBuilder")
      .def(py::init())
      .def("type_of", [](const ProgramBuilder& self, ValueId id) { return self.type_of(id)->annotation_str(); })
      .def("add_attribute", wrap_pybind_function(add_attribute))
      .def("parameter",
           wrap_pybind_function([](ProgramBuilder& self, const std::string& name, const std::string& type) {
             return self.parameter(name, parse_type(type));
           }))
      .def("constant", wrap_pybind_function([](ProgramBuilder& self, const py::object& value) {
             return self.constant(torch::jit::toIValue(value, c10::AnyType::get()));
           }))
      .def("list", wrap_pybind_function([](ProgramBuilder& self, const std::string& element, const Values& items) {
             return self.list(parse_type(element), items);
           }))
      .def("attribute", wrap_method(&ProgramBuilder::attribute))
      .def("call", wrap_method(&ProgramBuilder::call))
      .def("begin_branch", wrap_method(&ProgramBuilder::begin_branch))
      .def("begin_else", wrap_method(&ProgramBuilder::begin_else))
      .def("end_branch", wrap_method(&ProgramBuilder::end_branch))
      .def("begin_loop", wrap_method(&ProgramBuilder::begin_loop))
      .def("end_loop", wrap_method(&ProgramBuilder::end_loop))
      .def("finish", wrap_method(&ProgramBuilder::finish));
}

}  // namespace stillrun
