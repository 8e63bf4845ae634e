#include "runtime/support/private_generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace stillrun {
namespace {

/// It is on in every thread, and free but for factories. A key that only this thread turned on would upset Python's
/// higher-order operators and fake tensors.
constexpr c10::DispatchKey kKey = c10::DispatchKey::BackendSelect;
constexpr const char* kArgument = "generator";

thread_local PrivateGenerator* innermost = nullptr;

/// The seed, if nothing has been drawn since it was set.
std::optional<uint64_t> unused_seed(const at::Generator& generator) {
  const at::mt19937_data_pod state = generator.get<at::CPUGeneratorImpl>()->engine().data();
  return state.next_ == 0 ? std::optional(state.seed_) : std::nullopt;
}

void supply_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, std::vector<c10::IValue>* stack) {
  const c10::FunctionSchema& schema = op.schema();
  c10::IValue& generator =
      (*stack)[stack->size() - schema.arguments().size() + schema.argumentIndexWithName(kArgument).value()];
  if (generator.isNone() && innermost) {
    generator = innermost->generator();
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

/// Every random operator, a factory too, comes down to one of ATen's that takes a generator and is no factory.
std::vector<c10::RegistrationHandleRAII> register_kernels() {
  constexpr const char* kOwner = "stillrun's private generator";
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::RegistrationHandleRAII> handles;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->schema().argumentIndexWithName(kArgument) && !op->hasKernelForDispatchKey(kKey)) {
      handles.push_back(dispatcher.registerImpl(
          name, kKey, c10::KernelFunction::makeFromBoxedFunction<supply_generator>(), std::nullopt, nullptr, kOwner));
    }
  }
  return handles;
}

}  // namespace

PrivateGenerator::PrivateGenerator(at::Generator generator) : generator_(std::move(generator)), outer_(innermost) {
  static const auto registrations = register_kernels();
  innermost = this;
}

PrivateGenerator::~PrivateGenerator() {
  innermost = outer_;
}

PrivateGenerator* PrivateGenerator::current() {
  return innermost;
}

at::Generator& PrivateGenerator::generator() {
  at::Generator shared = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(shared.mutex());
  if (const std::optional<uint64_t> seed = unused_seed(shared); seed && seed != unused_seed(default_before_)) {
    generator_.set_current_seed(*seed);
    shared.set_state(default_before_.get_state());
  }
  return generator_;
}

at::Generator PrivateGenerator::copy_of_default() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.clone();
}

}  // namespace stillrun
