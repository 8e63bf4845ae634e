#include <ATen/core/class_type.h>

#include "runtime/program/deep_copy.h"
#include "runtime/program/nesting.h"
#include "runtime/program/passes/passes.h"

namespace stillrun {
namespace {

/// Adds the identity of all writable memory that `value` reaches.
void collect(const c10::IValue& value, std::unordered_set<const void*>& found) {
  for_each_reachable(value, [&](const c10::IValue& part) {
    if (part.isTensor() && part.toTensor().has_storage()) {
      found.insert(part.toTensor().storage().unsafeGetStorageImpl());
    } else if (part.isTensor() || part.isList() || part.isGenericDict() || part.isObject()) {
      found.insert(identity(part));
    }
  });
}

}  // namespace

State::State(std::span<const Graph> methods) {
  for (const Graph& graph : methods) {
    std::unordered_set<ValueId> created;
    for_each_node(graph.body, [&](const Node& node) {
      if (node.kind == Node::Kind::SetAttr) {
        assigned_.insert(node.attribute);
        written_ = written_ || !created.contains(node.inputs[0]);
      } else if (node.op && node.op->name == c10::prim::CreateObject) {
        created.insert(node.outputs[0]);
      } else if (node.op && !node.op->schema && !node.op->pure) {
        // A method of an interface, or of Python, is not inlined, and may assign to any module that it is given.
        opaque_calls_ = opaque_calls_ || std::ranges::any_of(node.inputs, [&](ValueId id) {
                          return graph.values[id].type->is_module();
                        });
      }
    });
  }
}

void State::analyze(std::span<const Graph> methods, std::span<const Escapes> analyses) {
  for (size_t i = 0; i < methods.size(); ++i) {
    const Graph& graph = methods[i];
    const Escapes& escapes = analyses[i];
    // What the model holds now under each name that the graph has for it.
    std::unordered_map<ValueId, c10::IValue> held;
    for (ValueId id = 0; id < graph.values.size(); ++id) {
      if (const auto& constant = graph.values[id].constant; constant && constant->isObject()) {
        held[id] = *constant;
      }
    }
    for_each_node(graph.body, [&](const Node& node) {
      if (node.kind == Node::Kind::GetAttr && held.contains(node.inputs[0]) && held[node.inputs[0]].isObject()) {
        held[node.outputs[0]] = held[node.inputs[0]].toObjectRef().getAttr(node.attribute);
      }
    });
    for (const auto& [id, value] : held) {
      if (escapes.escaping[id]) {
        collect(value, escaping_);
        written_ = written_ || (escapes.written[id] && is_mutable(graph.values[id].type) && !value.isNone());
      }
    }
  }
  analyzed_ = true;
}

bool State::is_constant(const ObjectPtr& object, const std::string& attribute) const {
  if (assigned_.contains(attribute)) {
    return false;
  }
  const c10::IValue value = object->getAttr(attribute);
  if (!analyzed_ && value.isModule()) {
    return !opaque_calls_;
  }
  std::unordered_set<const void*> reached;
  if (value.isModule()) {
    reached.insert(value.internalToPointer());
  } else {
    collect(value, reached);
  }
  if (!analyzed_) {
    return !opaque_calls_ && reached.empty();
  }
  reached.insert(object.get());
  return std::ranges::none_of(reached, [&](const void* identity) { return escaping_.contains(identity); });
}

}  // namespace stillrun
