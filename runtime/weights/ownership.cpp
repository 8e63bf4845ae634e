#include "runtime/weights/ownership.h"

#include "runtime/program/passes/passes.h"
#include "runtime/weights/sharing.h"

namespace stillrun {
namespace {

c10::Storage copy_of_state(const c10::Storage& storage) {
  const std::shared_ptr<Weight> weight = find_offered_weight(storage);
  const Weight::Lease lease = weight ? weight->lease() : nullptr;
  return copy_storage(storage);
}

}  // namespace

Program copy_program(const Program& source, DeepCopy& copy_attributes, DeepCopy& copy_literal) {
  Program program = source;
  program.root = copy_attributes(source.root).toObject();
  for (Graph& graph : program.methods) {
    for (Value& value : graph.values) {
      if (value.constant && !value.constant->isObject()) {
        value.constant = copy_literal(*value.constant);
      } else if (value.constant && value.constant->toObject() == source.root) {
        value.constant = program.root;
      }
    }
  }
  return program;
}

Program take_ownership(const Program& source, WeightStore& store) {
  const State state =
      find_state(source.methods, [&](const ops::Operator& op, ops::Stack& stack) { store.evaluate(op, stack); });
  DeepCopy copy_attributes(on_new_storage(
      [&](const c10::Storage& storage) { return state.holds(storage) ? copy_of_state(storage) : store.add(storage); }));
  DeepCopy copy_literal(on_new_storage([&](const c10::Storage& storage) { return store.add(storage); }));
  return copy_program(source, copy_attributes, copy_literal);
}

std::vector<std::shared_ptr<Weight>> adopt_storages(const ObjectPtr& root) {
  std::vector<std::shared_ptr<Weight>> weights;
  for_each_reachable(root, [&](const c10::IValue& value) {
    if (value.isTensor() && is_plain(value.toTensor()) && !find_offered_weight(value.toTensor().storage())) {
      offer_weight(weights.emplace_back(std::make_shared<Weight>(value.toTensor().storage())));
    }
  });
  return weights;
}

}  // namespace stillrun
