#include "runtime/engine.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/class_type.h>
#include <c10/util/ScopeExit.h>
#include <malloc.h>

#include <chrono>

#include "runtime/arguments.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/recorder.h"
#include "runtime/graph/deep_copy.h"
#include "runtime/graph/passes/passes.h"
#include "runtime/graph/torchscript.h"
#include "runtime/modes.h"

namespace stillrun {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kProfileTime(250);

void check_arguments(const Method& method, std::span<const c10::IValue> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    check_contents(method.schema.arguments()[i], arguments[i]);
  }
}

}  // namespace

Engine::Engine(ObjectPtr module, const Options& options, Quiet /*quiet*/)
    : module_(std::move(module)), options_(options), weights_(std::make_shared<Weights>()) {
  const InferenceModes modes;
  std::vector<Graph> graphs = import_methods(module_);
  const Optimized optimized = optimize(graphs);
  writes_state_ = optimized.writes_state;
  for (const Graph& graph : graphs) {
    trains_ = trains_ || behaves_as_in_training(graph);
    Code code = flatten(graph);
    weights_->add(code);
    methods_.push_back({graph.schema, std::make_shared<Executor>(std::move(code), options, weights_),
                        optimized.edited[methods_.size()]});
  }
}

Engine::Engine(ObjectPtr module, const Options& options) : Engine(std::move(module), options, Quiet()) {
  if (trains_) {
    TORCH_WARN(
        "stillrun: the model is in training mode, so dropout is random and batch norm uses each batch's statistics. "
        "For inference, call .eval() before compiling it.");
  }
}

std::vector<std::string> Engine::method_names() const {
  std::vector<std::string> names;
  for (const Method& method : methods_) {
    names.push_back(method.schema.name());
  }
  return names;
}

std::optional<std::string> Engine::text(const std::string& attribute) const {
  const c10::IValue value = module_->type()->hasAttribute(attribute) ? module_->getAttr(attribute) : c10::IValue();
  return value.isString() ? std::optional(value.toStringRef()) : std::nullopt;
}

const Method* Engine::find_method(std::string_view name) const {
  const auto found = std::ranges::find_if(methods_, [&](const Method& method) { return method.schema.name() == name; });
  return found == methods_.end() ? nullptr : &*found;
}

const Method& Engine::method(std::string_view name) const {
  const Method* found = find_method(name);
  TORCH_CHECK(found, "stillrun: the model has no method '", name, "'. It has [", c10::Join(", ", method_names()), "]");
  return *found;
}

std::unique_lock<std::mutex> Engine::take_turn() const {
  return writes_state_ ? std::unique_lock(state_mutex_) : std::unique_lock<std::mutex>();
}

c10::IValue Engine::run(const Method& method, std::span<c10::IValue> arguments) const {
  check_arguments(method, arguments);
  const std::unique_lock turn = take_turn();
  const InferenceModes modes;
  return method.executor->run(arguments);
}

Report Engine::rehearse(const Method& method, std::span<const c10::IValue> arguments, bool timed) const {
  check_arguments(method, arguments);
  const InferenceModes modes;
  const std::shared_ptr<Executor> executor =
      writes_state_ ? clone()->method(method.schema.name()).executor : method.executor;
  const auto run_on_copies = [&](Recorder& recorder) {
    std::vector<c10::IValue> copies(arguments.size());
    std::ranges::transform(arguments, copies.begin(), DeepCopy());
    executor->run(copies, &recorder);
  };

  Recorder first(executor->code());
  Recorder steady(executor->code());
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const at::Tensor seed = (std::scoped_lock(generator.mutex()), generator.get_state());
  const auto restore_seed = c10::make_scope_exit([&] {
    if (first.saw_fallback() || steady.saw_fallback()) {  // Only those draw numbers, and other threads may too.
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(seed);
    }
  });

  run_on_copies(first);  // It may plan, and finds the caches cold.
  if (!timed) {
    return first.finish(0);
  }
  int64_t calls = 0;
  try {
    for (const auto end = Clock::now() + kProfileTime; calls == 0 || Clock::now() < end; ++calls) {
      run_on_copies(steady);
    }
  } catch (const std::exception&) {
    return first.finish(1);  // The model's state has run out, as a cache that is full does.
  }
  return steady.finish(calls);
}

void Engine::with_module(c10::function_ref<void(const ObjectPtr&)> visit) const {
  const std::unique_lock turn = take_turn();
  const InferenceModes modes;
  weights_->with_sources([&] { visit(module_); });
}

std::shared_ptr<Engine> Engine::clone() const {
  ObjectPtr copy;
  with_module([&](const ObjectPtr& module) { copy = DeepCopy()(module).toObject(); });
  return std::shared_ptr<Engine>(new Engine(copy, options_, Quiet()));
}

Stats Engine::stats() const {
  Stats stats{.weight_bytes = weights_->bytes()};
  for (const Method& method : methods_) {
    method.executor->add_to(stats);
  }
  return stats;
}

void Engine::trim() const {
  for (const Method& method : methods_) {
    method.executor->trim();
  }
  malloc_trim(0);  // The allocator would hold on to what was freed.
}

}  // namespace stillrun
