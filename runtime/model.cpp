#include "stillrun/model.h"

#include "runtime/archive.h"
#include "runtime/arguments.h"
#include "runtime/engine.h"
#include "runtime/graph/torchscript.h"

namespace stillrun {

Model::Model(const torch::jit::Module& module, const Options& options)
    : Model(std::make_shared<const Engine>(copy_module(module), options)) {}

Model Model::load(const std::filesystem::path& path) {
  const Archive archive = read_archive(path);
  return Model(std::make_shared<const Engine>(archive.module, archive.options));
}

Model Model::load(const std::filesystem::path& path, const Options& options) {
  return Model(std::make_shared<const Engine>(read_archive(path).module, options));
}

void Model::save(const std::filesystem::path& path) const {
  write_archive(*engine_, path);
}

c10::IValue Model::run(Arguments arguments, const Keywords& keywords) const {
  return call("forward", std::move(arguments), keywords);
}

c10::IValue Model::call(std::string_view method, Arguments arguments, const Keywords& keywords) const {
  const Method& callee = engine_->method(method);
  bind_arguments(callee.schema, arguments, keywords);
  return engine_->run(callee, arguments);
}

const c10::FunctionSchema& Model::schema(std::string_view method) const {
  return engine_->method(method).schema;
}

Report Model::explain(Arguments arguments, const Keywords& keywords) const {
  bind_arguments(schema(), arguments, keywords);
  return engine_->rehearse(engine_->method("forward"), arguments, /*timed=*/false);
}

Report Model::profile(Arguments arguments, const Keywords& keywords) const {
  bind_arguments(schema(), arguments, keywords);
  return engine_->rehearse(engine_->method("forward"), arguments, /*timed=*/true);
}

Stats Model::stats() const {
  return engine_->stats();
}

void Model::trim() const {
  engine_->trim();
}

}  // namespace stillrun
