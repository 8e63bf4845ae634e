#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <unordered_set>

namespace stillrun {

struct Sampling {
  double temperature = 0;
  int64_t top_k = 0;
  double top_p = 1, min_p = 0, repetition_penalty = 1;
};

/// Chooses the tokens of one request. It filters in the order of transformers: the penalty, the temperature, top-k,
/// top-p and min-p.
class Sampler {
 public:
  /// Throws if a setting is out of range.
  Sampler(const Sampling& sampling, uint64_t seed, std::span<const int64_t> prompt);

  /// It overwrites the logits, and throws if they are not numbers.
  int64_t next(std::span<float> logits);

 private:
  int64_t draw(std::span<float> logits, float top);

  Sampling sampling_;
  std::mt19937_64 random_;
  std::unordered_set<int64_t> seen_;  // Only for a penalty.
};

}  // namespace stillrun
