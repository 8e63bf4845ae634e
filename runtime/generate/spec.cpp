#include "runtime/generate/spec.h"

#include <algorithm>

#include "runtime/program/tokens.h"

namespace stillrun {
namespace {

constexpr int64_t kVersion = 1, kLargest = int64_t{1} << 31;

int64_t read_count(Tokens& tokens, int64_t least) {
  const int64_t count = tokens.integer();
  if (count < least || count > kLargest) {
    tokens.refuse("a number is out of range");
  }
  return count;
}

int64_t read_field(Tokens& tokens, std::string_view name, int64_t least) {
  tokens.expect(name);
  return read_count(tokens, least);
}

std::vector<int64_t> read_counts(Tokens& tokens, int64_t least) {
  std::vector<int64_t> counts;
  tokens.list("(", ")", [&] { counts.push_back(read_count(tokens, least)); });
  return counts;
}

c10::ScalarType read_dtype(Tokens& tokens) {
  const std::string name = tokens.string();
  for (const c10::ScalarType dtype : {c10::kFloat, c10::kBFloat16, c10::kHalf, c10::kDouble}) {
    if (name == c10::toString(dtype)) {
      return dtype;
    }
  }
  tokens.refuse("expected a dtype of floats");
}

}  // namespace

DecoderSpec DecoderSpec::parse(std::string_view text) {
  Tokens tokens(text);
  const int64_t version = read_field(tokens, "version", 1);
  TORCH_CHECK_NOT_IMPLEMENTED(version == kVersion, "stillrun: the generator has version ", version,
                              ", and this release reads version ", kVersion, ". Upgrade stillrun");
  DecoderSpec spec{.vocabulary = read_field(tokens, "vocabulary", 1),
                   .context = read_field(tokens, "context", 2),
                   .horizon = read_field(tokens, "horizon", 1),
                   .batches = read_field(tokens, "batches", 0) != 0};
  tokens.expect("chunks");
  spec.chunks = read_counts(tokens, 2);
  std::ranges::sort(spec.chunks, std::greater());
  tokens.expect("stop");
  spec.stop_tokens = read_counts(tokens, 0);
  tokens.expect("sampling");
  spec.sampling = {tokens.real(), tokens.integer(), tokens.real(), tokens.real(), tokens.real()};
  while (tokens.take("keys")) {
    const c10::ScalarType dtype = read_dtype(tokens);
    const std::vector<int64_t> sizes = read_counts(tokens, 0);
    if (sizes.size() != 4 || std::min({sizes[0], sizes[1], sizes[2]}) == 0) {
      tokens.refuse("keys have the wrong sizes");
    }
    spec.keys.push_back({dtype, sizes[0], sizes[1], sizes[2], sizes[3]});
  }
  while (!tokens.at_end()) {
    tokens.expect("state");
    spec.states.push_back({read_dtype(tokens), read_counts(tokens, 1)});
  }
  return spec;
}

}  // namespace stillrun
