#include "ops/aten/overloads.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>

#include "ops/tensor/decline.h"

namespace stillrun::ops {
namespace {

using Handle = std::shared_ptr<const c10::OperatorHandle>;

/// ATen's overloads by qualified name.
const std::unordered_map<std::string, std::vector<Handle>>& aten_overloads() {
  static const auto all = [] {
    std::unordered_map<std::string, std::vector<Handle>> result;
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (auto op = name.name.starts_with("aten::") ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt) {
        result[name.name].push_back(std::make_shared<const c10::OperatorHandle>(*op));
      }
    }
    return result;
  }();
  return all;
}

bool writes_one_out(const c10::FunctionSchema& schema) {
  return schema.returns().size() == 1 && !schema.arguments().empty() && schema.arguments().back().is_out();
}

AtenOverloads search(const std::string& name, const c10::FunctionSchema& wanted) {
  AtenOverloads result;
  const auto named = aten_overloads().find(name);
  if (named == aten_overloads().end()) {
    return result;
  }
  for (const Handle& op : named->second) {
    const c10::FunctionSchema& schema = op->schema();
    const bool out = writes_one_out(schema);
    const auto same_type = [](const c10::Argument& a, const c10::Argument& b) { return *a.type() == *b.type(); };
    if (schema.returns().size() == 1 && (out || !schema.hasAnyAliasInfo()) &&
        std::ranges::equal(c10::ArrayRef(schema.arguments()).slice(0, schema.arguments().size() - (out ? 1 : 0)),
                           wanted.arguments(), same_type)) {
      (out ? result.out : result.functional) = op;
    }
  }
  return result;
}

}  // namespace

const AtenOverloads& find_overloads(const std::string& name, const c10::FunctionSchema& schema) {
  static std::mutex mutex;
  static std::unordered_map<const c10::FunctionSchema*, AtenOverloads> known;
  const std::scoped_lock lock(mutex);
  auto [entry, added] = known.try_emplace(&schema);
  if (added) {
    entry->second = search(name, schema);
  }
  require(entry->second.functional && entry->second.out,
          "no kernel takes these arguments, and ATen has no `out=` form of this overload");
  return entry->second;
}

std::vector<std::string> pointwise_aten_operators() {
  std::vector<std::string> names;
  for (const auto& [name, overloads] : aten_overloads()) {
    if (std::ranges::any_of(overloads, [](const Handle& op) {
          return op->hasTag(at::Tag::pointwise) && !op->hasTag(at::Tag::nondeterministic_seeded) &&
                 writes_one_out(op->schema());
        })) {
      names.push_back(name.substr(name.find("::") + 2));
    }
  }
  return names;
}

}  // namespace stillrun::ops
