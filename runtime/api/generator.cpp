#include "stillrun/generator.h"

#include <array>

#include "runtime/generate/batcher.h"
#include "runtime/generate/decoder.h"
#include "runtime/generate/kv_cache.h"

namespace stillrun {
namespace {

constexpr int64_t kLargestBatch = 256;

// The others keep the caches of requests that have ended.
constexpr int64_t kSlotsPerRow = 4;

std::shared_ptr<Batcher> batcher_for(const std::shared_ptr<const Decoder>& decoder, const GeneratorOptions& options) {
  TORCH_CHECK_VALUE(options.max_batch > 0 && options.max_batch <= kLargestBatch,
                    "stillrun: max_batch must be from 1 to ", kLargestBatch, ", but is ", options.max_batch);
  const DecoderSpec& spec = decoder->spec();
  const Scheduler::Limits limits{.batch = options.max_batch,
                                 .slots = options.max_batch * kSlotsPerRow,
                                 .bytes = options.cache_bytes,
                                 .slot_bytes = KvCache::slot_bytes(spec),
                                 .token_bytes = KvCache::token_bytes(spec),
                                 .crops = spec.states.empty(),
                                 .horizon = spec.horizon,
                                 .batches = spec.batches,
                                 .chunks = spec.chunks};
  const int64_t least = limits.slot_bytes + 2 * limits.token_bytes;
  TORCH_CHECK_VALUE(limits.bytes >= least, "stillrun: cache_bytes is ", limits.bytes,
                    ", but the shortest request needs ", least);
  const int64_t context = limits.token_bytes == 0
                              ? spec.context
                              : std::min(spec.context, (limits.bytes - limits.slot_bytes) / limits.token_bytes);
  const auto cache = std::make_shared<KvCache>(spec, limits.slots, context);
  // For a step of one sequence, a step of several and a chunk: the program that took the last of those.
  auto logits = [decoder, cache, hints = std::array<size_t, 3>{}](const Feed& feed) mutable {
    return decoder->logits(cache->arguments(feed), hints[feed.tokens.size() == 1 ? 0 : feed.rows.size() > 1 ? 1 : 2]);
  };
  return std::make_shared<Batcher>(spec, limits, context,
                                   Batcher::Backend{[cache](const SlotEdit& edit) { cache->apply(edit); }, logits});
}

}  // namespace

std::optional<int64_t> Stream::next() const {
  return channel_->next();
}

bool Stream::wait_for(std::chrono::milliseconds time) const {
  return channel_->wait_for(time);
}

void Stream::cancel() const {
  channel_->cancel();
}

Finish Stream::finish() const {
  return channel_->finish();
}

int64_t Stream::cached_tokens() const {
  return channel_->cached_tokens();
}

Generator::Generator(std::shared_ptr<const Decoder> decoder, const GeneratorOptions& options)
    : decoder_(std::move(decoder)), batcher_(batcher_for(decoder_, options)) {}

Generator Generator::load(const std::filesystem::path& path, const GeneratorOptions& options, const LoadOptions& how) {
  return {Decoder::load(path, how), options};
}

void Generator::save(const std::filesystem::path& path) const {
  decoder_->save(path);
}

Stream Generator::generate(Request request) const {
  const std::shared_ptr<Channel> channel = batcher_->submit(std::move(request));
  // The stream keeps the batcher alive, and cancels when it goes.
  return Stream({channel.get(), [channel, batcher = batcher_](Channel* /*same*/) { channel->cancel(); }});
}

int64_t Generator::context() const {
  return batcher_->context();
}

GeneratorStats Generator::stats() const {
  return batcher_->stats();
}

void Generator::close() const {
  batcher_->close();
}

}  // namespace stillrun
