// `stillrun._C`, which the Python package wraps.

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <sstream>

#include "runtime/archive/archive.h"
#include "runtime/graph/torchscript.h"
#include "runtime/plan/passes/passes.h"
#include "runtime/private_generator.h"
#include "runtime/settings.h"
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

/// For work that may wait for a call on another thread, which may itself need the GIL.
template <class Work>
auto without_gil(const Work& work) {
  const py::gil_scoped_release release;
  return work();
}

void add_report(py::module_& module) {
  py::class_<Report::Step>(module, "Step")
      .def_readonly("kernel", &Report::Step::kernel)
      .def_readonly("ops", &Report::Step::ops)
      .def_readonly("inputs", &Report::Step::inputs)
      .def_readonly("output", &Report::Step::output)
      .def_readonly("source", &Report::Step::source)
      .def_readonly("reason", &Report::Step::reason)
      .def_readonly("microseconds", &Report::Step::microseconds)
      .def_readonly("share", &Report::Step::share)
      .def("__repr__",
           [](const Report::Step& step) { return c10::str(step.kernel, "(", c10::Join(", ", step.ops), ")"); });
  py::class_<Report::Block>(module, "Block")
      .def_readonly("offset", &Report::Block::offset)
      .def_readonly("bytes", &Report::Block::bytes)
      .def_readonly("first_step", &Report::Block::first_step)
      .def_readonly("last_step", &Report::Block::last_step);
  py::class_<Report>(module, "Report")
      .def_readonly("steps", &Report::steps)
      .def_readonly("blocks", &Report::blocks)
      .def_readonly("arena_bytes", &Report::arena_bytes)
      .def_readonly("live_bytes", &Report::live_bytes)
      .def_readonly("fallback_ops", &Report::fallback_ops)
      .def("__repr__", [](const Report& report) { return c10::str(report); });
}

/// The fields of `stillrun.Stats`, by name.
std::map<std::string, uint64_t> stats_of(const Engine& engine) {
  const Stats stats = without_gil([&] { return engine.stats(); });
  return {{"calls", stats.calls},
          {"plan_hits", stats.plan_hits},
          {"plan_misses", stats.plan_misses},
          {"plans", stats.plans},
          {"plan_bytes", stats.plan_bytes},
          {"arena_bytes", stats.arena_bytes},
          {"weight_bytes", stats.weight_bytes}};
}

using TypedValues = std::map<std::string, std::pair<py::object, c10::TypePtr>>;
using EnginePtr = std::shared_ptr<Engine>;

EnginePtr make_engine(const Archive& source, const Settings& settings) {
  return std::make_shared<Engine>(source.module, with_settings(source.options, settings));
}

/// A module that TorchScript can call, trace and save in place of the model.
torch::jit::Module stand_in(const EnginePtr& engine) {
  std::vector<c10::FunctionSchema> schemas;
  for (const std::string& name : engine->method_names()) {
    schemas.push_back(engine->method(name).schema);
  }
  return module_forwarding_to(c10::make_intrusive<Handle>(engine), schemas);
}

void add_engine(py::module_& module) {
  py::class_<Engine, EnginePtr>(module, "Engine")
      .def_static("from_module", translated([](const torch::jit::Module& source, const Settings& settings) {
                    return make_engine({copy_module(source)}, settings);
                  }))
      .def_static("from_function",
                  translated([](const torch::jit::StrongFunctionPtr& source, const Settings& settings) {
                    return make_engine({module_calling(*source.function_)}, settings);
                  }))
      .def_static("from_source",
                  translated([](const std::string& source, const TypedValues& attributes, const Settings& settings) {
                    std::map<std::string, c10::IValue> values;
                    for (const auto& [name, typed] : attributes) {
                      values[name] = torch::jit::toIValue(typed.first, typed.second);
                    }
                    return make_engine({define_module(source, values)}, settings);
                  }))
      .def_static("from_file", translated([](const std::filesystem::path& path, const Settings& settings) {
                    return make_engine(read_archive(path), settings);
                  }))
      .def_static("from_bytes", translated([](std::string bytes, const std::string& name, const Settings& settings) {
                    std::istringstream in(std::move(bytes));
                    return make_engine(read_archive(in, name), settings);
                  }))
      .def("to_bytes",
           translated([](const Engine& self) { return py::bytes(without_gil([&] { return archive_bytes(self); })); }))
      .def("save", translated([](const Engine& self, const std::filesystem::path& path) {
             without_gil([&] { write_archive(self, path); });
           }))
      .def("clone", translated([](const Engine& self) { return without_gil([&] { return self.clone(); }); }))
      .def("stats", &stats_of)
      .def("trim", [](const Engine& self) { without_gil([&] { self.trim(); }); })
      .def("stand_in", translated([](const EnginePtr& self) { return stand_in(self); }))
      .def("schema", translated([](const Engine& self) { return self.method("forward").schema; }))
      .def("attribute", translated([](const Engine& self, const std::string& name) {
             std::optional<c10::IValue> value = self.plain_attribute(name);
             return value ? py::tuple(py::make_tuple(torch::jit::toPyObject(std::move(*value)))) : py::tuple();
           }))
      .def("methods", &Engine::method_names)
      .def("bind", translated([](const EnginePtr& self, py::handle caller, const std::string& method) {
             bind_caller(caller, self, method);
           }))
      .def_static("divert", translated([](py::handle caller, bool all) { divert_caller(caller, all); }))
      .def("handle", [](const EnginePtr& self) { return torch::jit::toPyObject(c10::make_intrusive<Handle>(self)); })
      .def("rehearse",
           translated([](const Engine& self, const py::tuple& positional, const py::dict& keywords, bool timed) {
             const Method& method = self.method("forward");
             const auto arguments = to_arguments(method, positional.ptr(), keywords.ptr());
             return without_gil([&] { return self.rehearse(method, arguments, timed, Interrupts(check_signals)); });
           }));
}

}  // namespace
}  // namespace stillrun

PYBIND11_MODULE(_C, module) {
  stillrun::add_caller_type(module);
  stillrun::add_report(module);
  stillrun::add_engine(module);
  stillrun::Turns::wait_by([](c10::function_ref<void()> block) {
    Py_IsInitialized() && PyGILState_Check() ? stillrun::without_gil(block) : block();
  });
  module.def("verify_every_trace", &stillrun::verify_every_trace);
  module.def("with_generator", [](const at::Generator& generator, const py::function& function) {
    const stillrun::PrivateGenerator scope(generator);
    return function();
  });
  module.def("check_settings",
             stillrun::translated([](const stillrun::Settings& settings) { stillrun::with_settings({}, settings); }));
  module.def("operators", [] {
    using enum stillrun::ops::Tier;
    py::dict tiers;
    for (const auto& [name, tier] : stillrun::ops::operator_tiers()) {
      tiers[py::str(name)] = tier == Planning ? "planning" : tier == Kernel ? "kernel" : "aten";
    }
    return tiers;
  });
}
