#pragma once

#include <c10/core/ScalarType.h>

#include <string_view>
#include <vector>

#include "runtime/generate/sampler.h"

namespace stillrun {

/// All that a generator knows of its model, besides the programs.
struct DecoderSpec {
  /// Of the keys or the values of some layers, each of which is a part.
  struct Keys {
    c10::ScalarType dtype;
    int64_t parts, heads, depth;
    int64_t window;  ///< 0 if a token sees all the earlier ones.
  };

  /// Of a recurrent or convolutional state, for one sequence.
  struct State {
    c10::ScalarType dtype;
    std::vector<int64_t> shape;
  };

  /// Reads text such as this. A file holds it in the record `extra/generator`.
  ///
  ///     version 1 vocabulary 49152 context 8192 horizon 8192 batches 1
  ///     chunks (256, 64, 16)
  ///     stop (2)
  ///     sampling 0.0 0 1.0 0.0 1.0
  ///     keys "BFloat16" (60, 3, 64, 0)
  ///     state "Float" (512, 3)
  static DecoderSpec parse(std::string_view text);

  int64_t vocabulary = 0, context = 0;
  /// In a call with a longer sequence than this, the model treats every token differently, as LongRoPE does.
  int64_t horizon = 0;
  bool batches = true;          ///< Sequences of different lengths can share a call.
  std::vector<int64_t> chunks;  ///< The numbers of tokens that a call can read, besides 1. The largest is first.
  std::vector<int64_t> stop_tokens;
  Sampling sampling;
  std::vector<Keys> keys;
  std::vector<State> states;
};

}  // namespace stillrun
