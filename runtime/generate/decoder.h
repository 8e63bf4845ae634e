#pragma once

#include <filesystem>

#include "runtime/archive/archive.h"
#include "runtime/generate/spec.h"

namespace stillrun {

/// A language model as a few programs over one set of weights. Each was recorded for some kinds of call, such as a
/// step of one sequence, and has guards that refuse the others.
class Decoder {
 public:
  using Programs = std::vector<std::shared_ptr<const Engine>>;

  /// The extra that holds the text of the spec.
  static constexpr const char* kSpec = "generator";

  Decoder(Programs programs, Extras extras);

  static std::shared_ptr<Decoder> load(const std::filesystem::path& path, const LoadOptions& how);
  void save(const std::filesystem::path& path) const;

  const DecoderSpec& spec() const { return spec_; }
  const Programs& programs() const { return programs_; }
  const Extras& extras() const { return extras_; }

  /// Those of each row's last token, for what `KvCache::arguments` gives. It tries program `hint` first, and sets that
  /// to the one that took the call.
  at::Tensor logits(const std::vector<at::Tensor>& arguments, size_t& hint) const;

 private:
  Programs programs_;
  Extras extras_;
  DecoderSpec spec_;
};

}  // namespace stillrun
