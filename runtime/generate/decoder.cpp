#include "runtime/generate/decoder.h"

#include "runtime/engine/arguments.h"
#include "runtime/engine/engine.h"
#include "stillrun/errors.h"

namespace stillrun {

Decoder::Decoder(Programs programs, Extras extras)
    : programs_(std::move(programs)), extras_(std::move(extras)), spec_(DecoderSpec::parse(extras_.at(kSpec))) {}

std::shared_ptr<Decoder> Decoder::load(const std::filesystem::path& path, const LoadOptions& how) {
  const Archive archive = read_programs(Input::of_file(path), how);
  TORCH_CHECK_VALUE(archive.extras.contains(kSpec), "stillrun: ", path,
                    " holds no generator. Open it as a model, with `load`");
  Programs programs;
  for (const auto& [name, entry] : archive.programs) {
    programs.push_back(std::make_shared<const Engine>(entry.program, entry.options));
  }
  return std::make_shared<Decoder>(std::move(programs), archive.extras);
}

void Decoder::save(const std::filesystem::path& path) const {
  std::map<std::string, const Engine*> named;
  for (const auto& program : programs_) {
    named.emplace(c10::str("decoder ", named.size()), program.get());
  }
  write_archive(named, path, extras_);
}

at::Tensor Decoder::logits(const std::vector<at::Tensor>& arguments, size_t& hint) const {
  const c10::IValue tuple = c10::ivalue::Tuple::create(std::vector<c10::IValue>(arguments.begin(), arguments.end()));
  std::string refusal;
  for (size_t tried = 0; tried < programs_.size(); ++tried, hint = (hint + 1) % programs_.size()) {
    const Engine& program = *programs_[hint];
    const Method& forward = program.method("forward");
    std::vector<c10::IValue> given{tuple};
    bind_arguments(forward.schema, given, {});
    try {
      at::Tensor logits = program.run(forward, given).toTupleRef().elements().at(0).toTensor().contiguous();
      TORCH_CHECK(logits.sizes() == c10::IntArrayRef({arguments[0].size(0), spec_.vocabulary}),
                  "stillrun: the model gave logits of the shape ", logits.sizes());
      return logits;
    } catch (const GuardError& error) {  // It has written no more than keys that the next try writes again.
      refusal = error.what();
    }
  }
  throw GuardError(c10::str("stillrun: the model takes a path here that was not recorded. ", refusal));
}

}  // namespace stillrun
