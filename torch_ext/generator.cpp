#include "torch_ext/generator.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "runtime/engine/engine.h"
#include "runtime/generate/decoder.h"
#include "runtime/generate/kv_cache.h"
#include "stillrun/generator.h"

namespace py = pybind11;

namespace stillrun {
namespace {

using torch::wrap_pybind_function;
using torch::wrap_pybind_function_no_gil;
using Tokens = std::vector<int64_t>;

void add_decoder(py::module_& module) {
  const auto make_cache = [](const std::string& spec, int64_t slots, int64_t tokens) {
    return KvCache(DecoderSpec::parse(spec), slots, tokens);
  };
  const auto arguments = [](const KvCache& self, const Tokens& slots, const Tokens& pasts, const Tokens& tokens) {
    Feed feed{.tokens = tokens};
    for (size_t row = 0; row < slots.size(); ++row) {
      feed.rows.push_back({.slot = slots[row], .past = pasts.at(row)});
    }
    return self.arguments(feed);
  };
  py::class_<KvCache>(module, "KvCache")
      .def_static("of", wrap_pybind_function(make_cache))
      .def("arguments", wrap_pybind_function(arguments));

  const auto make_decoder = [](const std::vector<std::shared_ptr<Engine>>& programs, const Extras& extras) {
    return std::make_shared<Decoder>(Decoder::Programs(programs.begin(), programs.end()), extras);
  };
  const auto load = [](const std::filesystem::path& path, bool mmap, bool verify) {
    return Decoder::load(path, {mmap, verify});
  };
  const auto save = [](const Decoder& self, const std::filesystem::path& path, Extras more) {
    more.insert(self.extras().begin(), self.extras().end());
    Decoder(self.programs(), more).save(path);
  };
  const auto programs = [](const Decoder& self) {
    std::vector<std::shared_ptr<Engine>> engines(self.programs().size());
    std::ranges::transform(self.programs(), engines.begin(),
                           [](const auto& engine) { return std::const_pointer_cast<Engine>(engine); });
    return engines;
  };
  py::class_<Decoder, std::shared_ptr<Decoder>>(module, "Decoder")
      .def_static("of", wrap_pybind_function(make_decoder))
      .def_static("load", wrap_pybind_function(load))
      .def("save", wrap_pybind_function_no_gil(save))
      .def("programs", programs)
      .def("spec", [](const Decoder& self) { return self.extras().at(Decoder::kSpec); });
}

void add_stream(py::module_& module) {
  const auto next = [](const Stream& self) {
    for (bool is_ready = false; !is_ready;) {
      // At exit Python ends a daemon thread that asks for the GIL, which within a destructor would abort the process.
      PyThreadState* const state = PyEval_SaveThread();
      is_ready = self.wait_for(std::chrono::milliseconds(100));
      PyEval_RestoreThread(state);
      if (PyErr_CheckSignals() != 0) {
        throw py::error_already_set();
      }
    }
    return self.next();
  };
  py::class_<Stream>(module, "Stream")
      .def("next", wrap_pybind_function(next))
      .def("cancel", &Stream::cancel)
      .def("finish", [](const Stream& self) { return static_cast<int>(self.finish()); })
      .def("cached_tokens", &Stream::cached_tokens);
}

}  // namespace

void add_generator(py::module_& module) {
  add_decoder(module);
  add_stream(module);
  using Real = std::optional<double>;
  using Integer = std::optional<int64_t>;
  const auto make = [](const std::shared_ptr<Decoder>& decoder, int64_t max_batch, int64_t cache_bytes) {
    return Generator(decoder, {max_batch, cache_bytes});
  };
  const auto generate = [](const Generator& self, const Tokens& prompt, Integer max_new_tokens, Real temperature,
                           Integer top_k, Real top_p, Real min_p, Real repetition_penalty, std::optional<uint64_t> seed,
                           const std::optional<Tokens>& stop_tokens) {
    return self.generate(
        {prompt, max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed, stop_tokens});
  };
  const auto stats = [](const Generator& self) {
    const GeneratorStats now = self.stats();
    return std::tuple(now.running, now.waiting, now.cache_bytes, now.read_tokens, now.new_tokens, now.steps);
  };
  py::class_<Generator>(module, "Generator", py::release_gil_before_calling_cpp_dtor())
      .def_static("of", wrap_pybind_function(make))
      .def("generate", wrap_pybind_function(generate))
      .def("context", &Generator::context)
      .def("stats", wrap_pybind_function(stats))
      .def("close", &Generator::close, py::call_guard<py::gil_scoped_release>());
}

}  // namespace stillrun
