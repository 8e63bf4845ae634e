// `stillrun._C`, which the Python package wraps.

#include <ATen/core/class_type.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "runtime/archive/archive.h"
#include "runtime/support/debugging.h"
#include "runtime/support/private_generator.h"
#include "runtime/support/settings.h"
#include "runtime/support/workers.h"
#include "runtime/torchscript/torchscript.h"
#include "runtime/weights/quantize.h"
#include "torch_ext/builder.h"
#include "torch_ext/caller.h"
#include "torch_ext/decoding.h"
#include "torch_ext/generator.h"
#include "torch_ext/handle.h"
#include "torch_ext/profile.h"
#include "torch_ext/watch.h"
#include "torch_ext/weights.h"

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
      .def_readonly("precision", &Report::Step::precision)
      .def_readonly("skips_rows", &Report::Step::skips_rows)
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

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

void collect(const c10::IValue& value, const std::string& path, NamedTensors& found) {
  if (value.isTensor() && value.toTensor().has_storage()) {
    found.emplace_back(path, value.toTensor());
  } else if (value.isModule()) {
    const c10::ivalue::Object& module = value.toObjectRef();
    for (size_t slot = 0; slot < module.slots().size(); ++slot) {
      collect(module.getSlot(slot), (path.empty() ? "" : path + ".") + module.type()->getAttributeName(slot), found);
    }
  }
}

/// The tensors among the program's attributes, by their dotted paths. Their elements must not be read.
NamedTensors named_tensors(const Engine& engine) {
  NamedTensors found;
  engine.with_program(
      [&](const Program& program, const WeightStore& /*weights*/) { collect(program.root, "", found); });
  return found;
}

using EnginePtr = std::shared_ptr<Engine>;

/// What `make` gives for the engine's program.
EnginePtr remade(const Engine& engine, const std::function<EnginePtr(const Program&)>& make) {
  const py::gil_scoped_release release;
  EnginePtr result;
  engine.with_program([&](const Program& program, const WeightStore& /*weights*/) { result = make(program); });
  return result;
}

EnginePtr load_engine(const std::shared_ptr<Input>& input, const Settings& settings, const LoadOptions& how) {
  const Archive archive = read_archive(input, how);
  return std::make_shared<Engine>(archive.main().program, with_settings(archive.main().options, settings));
}

std::map<std::string, EnginePtr> load_programs(const std::filesystem::path& path) {
  const Archive archive = read_programs(Input::of_file(path), {});
  std::map<std::string, EnginePtr> engines;
  for (const auto& [name, entry] : archive.programs) {
    engines[name] = Engine::on_aten(entry.program, entry.options);
  }
  return engines;
}

void save_programs(const std::map<std::string, const Engine*>& engines, const std::filesystem::path& path,
                   const Extras& extras) {
  without_gil([&] { write_archive(engines, path, extras); });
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
      .def_static(
          "from_program",
          translated([](const Program& program, const Settings& settings, const std::vector<QuantSpec>& specs) {
            return without_gil([&] { return std::make_shared<Engine>(program, with_settings({}, settings), specs); });
          }))
      .def_static("on_aten", translated([](const Program& program, const Settings& settings) {
                    return Engine::on_aten(program, with_settings({}, settings));
                  }))
      .def_static("from_file",
                  translated([](const std::filesystem::path& path, const Settings& settings, bool mmap, bool verify) {
                    return load_engine(Input::of_file(path), settings, {mmap, verify});
                  }))
      .def_static(
          "from_bytes", translated([](std::string bytes, std::string name, const Settings& settings, bool verify) {
            return load_engine(Input::of_bytes(std::move(bytes), std::move(name)), settings, {.verify = verify});
          }))
      .def("to_bytes", translated([](const Engine& self, bool packed) {
             return py::bytes(without_gil([&] { return archive_bytes(self, {packed}); }));
           }))
      .def("save", translated([](const Engine& self, const std::filesystem::path& path, bool packed) {
             without_gil([&] { write_archive(self, path, {packed}); });
           }))
      .def("clone", translated([](const Engine& self) { return without_gil([&] { return self.clone(); }); }))
      .def("rebuilt", translated([](const Engine& self, const Settings& settings, const std::vector<QuantSpec>& specs) {
             return remade(self, [&](const Program& program) {
               return std::make_shared<Engine>(program, with_settings(self.options(), settings), specs);
             });
           }))
      .def("reference", translated([](const Engine& self) {
             return remade(self, [&](const Program& program) { return Engine::on_aten(program, self.options()); });
           }))
      .def("tensors", translated([](const Engine& self) { return without_gil([&] { return named_tensors(self); }); }))
      .def("precision", &Engine::precision)
      .def("narrowest_format", &Engine::narrowest_format)
      .def("writes_state", &Engine::writes_state)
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
      .def("report",
           translated([](const Engine& self, const py::tuple& positional, const py::dict& keywords, bool timed) {
             const Method& method = self.method("forward");
             const auto arguments = to_arguments(method, positional.ptr(), keywords.ptr());
             return without_gil([&] { return self.report(method, arguments, timed, Interrupts(check_signals)); });
           }));
}

}  // namespace
}  // namespace stillrun

PYBIND11_MODULE(_C, module) {
  stillrun::add_caller_type(module);
  stillrun::add_report(module);
  stillrun::add_builder(module);
  stillrun::add_weights(module);
  stillrun::add_engine(module);
  stillrun::add_attribute_watch(module);
  stillrun::add_write_watch(module);
  stillrun::add_decoding(module);
  stillrun::add_generator(module);
  stillrun::add_profile(module);
  module.def("load_programs", stillrun::translated(stillrun::load_programs));
  module.def("save_programs", stillrun::translated(stillrun::save_programs));
  stillrun::StateLock::wait_by([](c10::function_ref<void()> block) {
    Py_IsInitialized() && PyGILState_Check() ? stillrun::without_gil(block) : block();
  });
  module.def("end_workers", stillrun::end_workers);
  module.def("verify_every_pass", &stillrun::verify_every_pass);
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
