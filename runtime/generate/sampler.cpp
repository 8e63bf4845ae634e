#include "runtime/generate/sampler.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace stillrun {
namespace {

struct Candidate {
  float weight;  ///< 1 for the likeliest.
  int32_t token;
};

using Candidates = std::vector<Candidate>;

bool is_likelier(const Candidate& a, const Candidate& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
}

double total_of(const Candidates& candidates) {
  return std::transform_reduce(candidates.begin(), candidates.end(), 0.0, std::plus(), std::mem_fn(&Candidate::weight));
}

void drop_under(Candidates& candidates, double weight) {
  std::erase_if(candidates, [&](const Candidate& one) { return one.weight < weight; });
}

/// Those that tie with the last one stay too.
void keep_top_k(Candidates& candidates, int64_t k) {
  std::vector<Candidate> best(k);
  std::ranges::partial_sort_copy(candidates, best, is_likelier);
  drop_under(candidates, best.back().weight);
}

/// The first candidate at which the running sum of the weights exceeds `sum`, or else the last.
Candidates::iterator passing(Candidates& candidates, double sum) {
  return std::find_if(candidates.begin(), candidates.end() - 1,
                      [&](const Candidate& one) { return (sum -= one.weight) < 0; });
}

void keep_top_p(Candidates& candidates, double p) {
  const double total = total_of(candidates);
  // All that are this light weigh too little together, so they need no sorting.
  drop_under(candidates, std::min((1 - p) * total / static_cast<double>(candidates.size()), 1.0));
  std::ranges::sort(candidates, is_likelier);
  candidates.erase(passing(candidates, p * total) + 1, candidates.end());
}

}  // namespace

Sampler::Sampler(const Sampling& sampling, uint64_t seed, std::span<const int64_t> prompt)
    : sampling_(sampling), random_(seed) {
  const auto [temperature, top_k, top_p, min_p, penalty] = sampling;
  TORCH_CHECK_VALUE(temperature >= 0 && temperature <= 1e6, "stillrun: temperature must be from 0 to 1e6, but is ",
                    temperature);
  TORCH_CHECK_VALUE(top_k >= 0, "stillrun: top_k must not be negative, but is ", top_k);
  TORCH_CHECK_VALUE(top_p >= 0 && top_p <= 1, "stillrun: top_p must be from 0 to 1, but is ", top_p);
  TORCH_CHECK_VALUE(min_p >= 0 && min_p <= 1, "stillrun: min_p must be from 0 to 1, but is ", min_p);
  TORCH_CHECK_VALUE(penalty >= 1e-6 && penalty <= 1e6, "stillrun: repetition_penalty must be from 1e-6 to 1e6, but is ",
                    penalty);
  if (penalty != 1) {
    seen_.insert(prompt.begin(), prompt.end());
  }
}

int64_t Sampler::next(std::span<float> logits) {
  const auto penalty = static_cast<float>(sampling_.repetition_penalty);
  for (const int64_t token : seen_) {
    logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
  }
  const auto top = at::from_blob(logits.data(), {std::ssize(logits)}).max().item<float>();
  TORCH_CHECK(std::isfinite(top), "stillrun: the model gave a logit of ", top);
  const bool is_greedy = static_cast<float>(sampling_.temperature) < std::numeric_limits<float>::min();
  const int64_t token = is_greedy ? std::ranges::find(logits, top) - logits.begin() : draw(logits, top);
  if (sampling_.repetition_penalty != 1) {
    seen_.insert(token);
  }
  return token;
}

int64_t Sampler::draw(std::span<float> logits, float top) {
  at::from_blob(logits.data(), {std::ssize(logits)}).sub_(top).div_(sampling_.temperature).exp_();
  Candidates candidates(logits.size());
  for (size_t token = 0; token < logits.size(); ++token) {
    candidates[token] = {logits[token], static_cast<int32_t>(token)};
  }
  if (sampling_.top_k > 0 && sampling_.top_k < std::ssize(candidates)) {
    keep_top_k(candidates, sampling_.top_k);
  }
  if (sampling_.top_p < 1) {
    keep_top_p(candidates, sampling_.top_p);
  }
  drop_under(candidates, std::max<double>(sampling_.min_p, std::numeric_limits<float>::min()));
  const double share = std::ldexp(static_cast<double>(random_() >> 11), -53);  // The same in every C++ library.
  return passing(candidates, share * total_of(candidates))->token;
}

}  // namespace stillrun
