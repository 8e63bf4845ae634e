#include "stillrun/model.h"

#include "runtime/archive/archive.h"
#include "runtime/engine/arguments.h"
#include "runtime/engine/engine.h"
#include "runtime/torchscript/torchscript.h"

namespace stillrun {
namespace {

/// The attribute is a list of (name, dtype, shape), which the translation of an export writes.
std::vector<Leaves::Leaf> read_leaves(const Engine& engine, const std::string& attribute) {
  std::vector<Leaves::Leaf> leaves;
  if (const std::optional<c10::IValue> stored = engine.plain_attribute(attribute)) {
    for (const c10::IValue& leaf : stored->toListRef()) {
      const auto& fields = leaf.toTupleRef().elements();
      const int64_t dtype = fields.at(1).toInt();
      leaves.push_back({fields.at(0).toStringRef(),
                        dtype < 0 ? c10::ScalarType::Undefined : static_cast<c10::ScalarType>(dtype),
                        fields.at(2).toIntVector()});
    }
  }
  return leaves;
}

}  // namespace

Model::Model(const torch::jit::Module& module, const Options& options)
    : Model(std::make_shared<const Engine>(import_script(object_of(module)), options)) {}

Model Model::load(const std::filesystem::path& path) {
  return load(path, std::nullopt, {});
}

Model Model::load(const std::filesystem::path& path, const Options& options, const LoadOptions& how) {
  const Archive archive = read_archive(Input::of_file(path), how);
  return Model(std::make_shared<const Engine>(archive.main().program, options));
}

Model Model::load(const std::filesystem::path& path, std::nullopt_t /*options*/, const LoadOptions& how) {
  const Archive archive = read_archive(Input::of_file(path), how);
  return Model(std::make_shared<const Engine>(archive.main().program, archive.main().options));
}

void Model::save(const std::filesystem::path& path, const SaveOptions& how) const {
  write_archive(*engine_, path, how);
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

Leaves Model::leaves() const {
  return {read_leaves(*engine_, "_stillrun_arguments"), read_leaves(*engine_, "_stillrun_results")};
}

Report Model::explain(Arguments arguments, const Keywords& keywords) const {
  bind_arguments(schema(), arguments, keywords);
  return engine_->report(engine_->method("forward"), arguments, /*timed=*/false);
}

Report Model::profile(Arguments arguments, const Keywords& keywords) const {
  bind_arguments(schema(), arguments, keywords);
  return engine_->report(engine_->method("forward"), arguments, /*timed=*/true);
}

Stats Model::stats() const {
  return engine_->stats();
}

void Model::trim() const {
  engine_->trim();
}

}  // namespace stillrun
