#include "runtime/engine/engine.h"

#include <ATen/core/class_type.h>
#include <malloc.h>

#include <chrono>

#include "runtime/engine/arguments.h"
#include "runtime/exec/executor.h"
#include "runtime/exec/recorder.h"
#include "runtime/program/deep_copy.h"
#include "runtime/program/nesting.h"
#include "runtime/program/passes/passes.h"
#include "runtime/support/debugging.h"
#include "runtime/support/modes.h"
#include "runtime/support/settings.h"
#include "runtime/weights/ownership.h"
#include "runtime/weights/quantize.h"

namespace stillrun {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kProfileTime(250);

void check_arguments(const Method& method, std::span<const c10::IValue> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    check_contents(method.schema.arguments()[i], arguments[i]);
  }
}

bool is_plain_data(const c10::IValue& value) {
  bool all = !value.isTensor() && !value.isObject();
  for_each_child(value, [&](const c10::IValue& child) { all = all && is_plain_data(child); });
  return all;
}

/// Refuses a model of which no call could succeed. One with another method that works is let through.
void check_some_method_runs(std::span<const Graph> methods) {
  if (!methods.empty() && std::ranges::all_of(methods, unavoidable_refusal)) {
    const ops::Operator& op = *unavoidable_refusal(methods[0]);
    TORCH_CHECK(false, "stillrun: every call of the model would fail: ", op.explain_refusal());
  }
}

}  // namespace

Engine::Engine(const Program& source, const Options& options, Runs runs, const WeightStore* lender)
    : options_(options), runs_(runs), weights_(std::make_shared<WeightStore>(runs == Runs::Plans)) {
  options_.precision = source.precision;
  TORCH_CHECK_VALUE(options.linear != Linear::Blas || source.precision == Precision::Float32,
                    "stillrun: linear='blas' needs the weights as they came, and cannot go with a precision");
  const OwnModes modes;
  if (lender) {
    weights_->share(*lender);
  }
  program_ = take_ownership(source, *weights_);
  std::vector<Graph> graphs = program_.methods;
  const auto evaluate = [&](const ops::Operator& op, ops::Stack& stack) { weights_->evaluate(op, stack); };
  const Optimized optimized = optimize(graphs, evaluate, verifies_passes(options));
  check_some_method_runs(graphs);
  writes_state_ = optimized.writes_state;
  for (const Graph& graph : graphs) {
    trains_ = trains_ || behaves_as_in_training(graph);
    Code code = flatten(graph);
    weights_->add(code, /*packs=*/options.linear != Linear::Blas);
    methods_.push_back({graph.schema,
                        std::make_shared<Executor>(std::move(code), options, weights_, runs == Runs::Plans),
                        optimized.edited[methods_.size()]});
  }
  if (runs == Runs::Plans) {
    weights_->settle();
  }
}

std::shared_ptr<Engine> Engine::on_aten(const Program& source, const Options& options) {
  return std::shared_ptr<Engine>(new Engine(source, options, Runs::Aten));
}

Engine::Engine(const Program& source, const Options& options) : Engine(source, options, std::span<const QuantSpec>()) {}

Engine::Engine(const Program& source, const Options& options, std::span<const QuantSpec> specs)
    : Engine(quantize(source, options.precision, specs).program, options, Runs::Plans) {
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

const char* Engine::precision() const {
  return options_.precision != Precision::Float32 ? name(options_.precision) : narrowest_format();
}

const char* Engine::narrowest_format() const {
  return name(weights_->narrowest_format());
}

std::optional<c10::IValue> Engine::plain_attribute(const std::string& name) const {
  const std::unique_lock turn = state_lock_.take();
  const ObjectPtr& root = program_.root;
  if (!root->type()->hasAttribute(name) || !is_plain_data(root->getAttr(name))) {
    return std::nullopt;
  }
  return DeepCopy()(root->getAttr(name));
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

c10::IValue Engine::run(const Method& method, std::span<c10::IValue> arguments, Interrupts interrupts) const {
  check_arguments(method, arguments);
  std::optional<StateLock::Call> turn;
  if (writes_state_) {
    TORCH_CHECK(!c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE),
                "stillrun: the model writes state, where a call under FakeTensorMode would leave fake tensors");
    turn.emplace(state_lock_);
  }
  const InferenceModes modes;
  c10::IValue result = method.executor->run(arguments, interrupts);
  weights_->check_files();
  return result;
}

Report Engine::report(const Method& method, std::span<const c10::IValue> arguments, bool timed,
                      Interrupts interrupts) const {
  check_arguments(method, arguments);
  const OwnModes modes;
  const std::shared_ptr<Executor> executor =
      writes_state_ ? clone()->method(method.schema.name()).executor : method.executor;
  const auto run_on_copies = [&](Recorder& recorder) {
    std::vector<c10::IValue> copies(arguments.size());
    std::ranges::transform(arguments, copies.begin(), DeepCopy());
    executor->run(copies, interrupts, &recorder);
  };

  Recorder first(executor->code());
  Recorder steady(executor->code());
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
    if (interrupts.has_fired()) {
      throw;
    }
    return first.finish(1);  // The model's state has run out, as a cache that is full does.
  }
  return steady.finish(calls);
}

void Engine::with_program(c10::function_ref<void(const Program&, const WeightStore&)> visit) const {
  const std::unique_lock turn = state_lock_.take();
  const OwnModes modes;
  visit(program_, *weights_);
  weights_->check_files();
}

std::shared_ptr<Engine> Engine::clone() const {
  const std::unique_lock turn = state_lock_.take();
  return std::shared_ptr<Engine>(new Engine(program_, options_, runs_, runs_ == Runs::Aten ? weights_.get() : nullptr));
}

Stats Engine::stats() const {
  Stats stats{.weight_bytes = weights_->bytes(), .precision = precision()};
  for (const Method& method : methods_) {
    method.executor->add_to(stats);
  }
  return stats;
}

void Engine::trim() const {
  for (const Method& method : methods_) {
    method.executor->trim();
  }
  weights_->trim();
  malloc_trim(0);  // The allocator would hold on to what was freed.
}

}  // namespace stillrun
