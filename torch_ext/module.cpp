// `stillrun._C`, which the Python package wraps.

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "runtime/graph/torchscript.h"
#include "torch_ext/caller.h"
#include "torch_ext/handle.h"

namespace py = pybind11;

namespace stillrun {
namespace {

/// Turns ATen's errors and warnings into Python's.
template <class Function>
auto translated(Function function) {
  return torch::wrap_pybind_function(std::move(function));
}

void add_report(py::module_& module) {
  py::class_<Report::Step>(module, "Step")
      .def_readonly("kernel", &Report::Step::kernel)
      .def_readonly("ops", &Report::Step::ops)
      .def_readonly("output", &Report::Step::output)
      .def("__repr__",
           [](const Report::Step& step) { return c10::str(step.kernel, "(", c10::Join(", ", step.ops), ")"); });
  py::class_<Report>(module, "Report")
      .def_readonly("steps", &Report::steps)
      .def_readonly("arena_bytes", &Report::arena_bytes)
      .def_readonly("live_bytes", &Report::live_bytes)
      .def_readonly("fallback_ops", &Report::fallback_ops)
      .def("__repr__", [](const Report& report) { return c10::str(report); });
}

using EnginePtr = std::shared_ptr<Engine>;

EnginePtr make_engine(ObjectPtr module, const std::string& linear, bool debug) {
  return std::make_shared<Engine>(std::move(module), Options{parse_linear(linear), debug});
}

void add_engine(py::module_& module) {
  py::class_<Engine, EnginePtr>(module, "Engine")
      .def_static("from_module", translated([](const torch::jit::Module& source, const std::string& linear,
                                               bool debug) { return make_engine(copy_module(source), linear, debug); }))
      .def_static("from_function",
                  translated([](const torch::jit::StrongFunctionPtr& source, const std::string& linear, bool debug) {
                    return make_engine(module_calling(*source.function_), linear, debug);
                  }))
      .def_static("from_file", translated([](const std::filesystem::path& path, const std::string& linear, bool debug) {
                    return make_engine(load_module(path), linear, debug);
                  }))
      .def("methods", &Engine::method_names)
      .def("bind", translated([](const EnginePtr& self, py::handle caller, const std::string& method) {
             bind_caller(caller, self, method);
           }))
      .def("handle", [](const EnginePtr& self) { return torch::jit::toPyObject(c10::make_intrusive<Handle>(self)); })
      .def("explain", translated([](const Engine& self, const py::tuple& positional, const py::dict& keywords) {
             const Method& method = self.method("forward");
             const auto arguments = to_arguments(method, positional.ptr(), keywords.ptr());
             const py::gil_scoped_release release;
             return self.explain(method, arguments);
           }));
}

}  // namespace
}  // namespace stillrun

PYBIND11_MODULE(_C, module) {
  stillrun::add_caller_type(module);
  stillrun::add_report(module);
  stillrun::add_engine(module);
  module.def("operators", stillrun::ops::operators_with_rules);
}
