#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <vector>

#include "stillrun/files.h"

namespace stillrun {

class Batcher;
class Channel;
class Decoder;

/// What to generate. A field that is left empty follows the model's own `generation_config`.
struct Request {
  std::vector<int64_t> prompt;
  std::optional<int64_t> max_new_tokens;  ///< If empty, as many as the context holds.
  std::optional<double> temperature;      ///< 0 is greedy search.
  std::optional<int64_t> top_k;           ///< 0 keeps all.
  std::optional<double> top_p, min_p, repetition_penalty;
  std::optional<uint64_t> seed;                     ///< If empty, each request draws its own.
  std::optional<std::vector<int64_t>> stop_tokens;  ///< The stream ends with the first of these.
};

enum class Finish : uint8_t { Running, Stop, Length, Cancelled, Failed };

/// The tokens of one request, as they come. Any thread may use it, and destroying it cancels the request.
class Stream {
 public:
  Stream(Stream&&) noexcept = default;
  Stream& operator=(Stream&&) noexcept = default;
  ~Stream() = default;

  /// Waits for the next token, and gives nothing after the last. Throws if the model has failed on this request.
  std::optional<int64_t> next() const;

  /// Waits until `next` would not. False if the time ran out first.
  bool wait_for(std::chrono::milliseconds time) const;

  /// Frees its place in the batch. It gives no more tokens.
  void cancel() const;

  /// `Running` until the last token has been taken.
  Finish finish() const;

  /// How many of the prompt's tokens came from the cache of an earlier request. It is known with the first token.
  int64_t cached_tokens() const;

 private:
  friend class Generator;
  explicit Stream(std::shared_ptr<Channel> channel) : channel_(std::move(channel)) {}

  std::shared_ptr<Channel> channel_;
};

struct GeneratorOptions {
  int64_t max_batch = 16;                  ///< The requests that run at once. The others wait.
  int64_t cache_bytes = int64_t{2} << 30;  ///< For the keys and values of all requests, taken as they are needed.
};

/// What a generator has done since it was made, and what it holds now.
struct GeneratorStats {
  int64_t running = 0, waiting = 0;
  int64_t cache_bytes = 0;
  int64_t read_tokens = 0;  ///< By the model: those of prompts that no cache had, and the new ones as they came.
  int64_t new_tokens = 0;
  int64_t steps = 0;  ///< Calls of the model.
};

/// A decoder that turns token ids into token ids, for any number of threads at once. Their requests share each step.
/// It works on a thread of its own, with ATen's number of threads. Copies share everything.
class Generator {
 public:
  /// Opens a file that `save` or `stillrun pack` wrote. Such a file is code: load only what you trust.
  static Generator load(const std::filesystem::path& path, const GeneratorOptions& options = {},
                        const LoadOptions& how = {});

  /// For the Python module, which records the decoder.
  Generator(std::shared_ptr<const Decoder> decoder, const GeneratorOptions& options);

  /// `path` has the old contents or the new, never a part.
  void save(const std::filesystem::path& path) const;

  /// Returns at once. Throws if the request is invalid, or can never fit.
  Stream generate(Request request) const;

  /// The most tokens that a prompt and its answer can have together, by the model and by `cache_bytes`.
  int64_t context() const;

  GeneratorStats stats() const;

  /// Cancels all requests, refuses new ones, and waits for the step that is running.
  void close() const;

 private:
  std::shared_ptr<const Decoder> decoder_;
  std::shared_ptr<Batcher> batcher_;
};

}  // namespace stillrun
