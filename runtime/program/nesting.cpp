#include "runtime/program/nesting.h"

namespace stillrun {
namespace {

/// Takes the items from `budget`, and stops once that is negative.
void count_items(const c10::IValue& value, int64_t& budget) {
  budget -= static_cast<int64_t>(value.isTuple()         ? value.toTupleRef().size()
                                 : value.isList()        ? value.toListRef().size()
                                 : value.isGenericDict() ? value.toGenericDict().size()
                                                         : 0);
  if (budget >= 0) {
    for_each_child(value, [&](const c10::IValue& child) { count_items(child, budget); });
  }
}

}  // namespace

bool has_more_items(const c10::IValue& value, int64_t limit) {
  count_items(value, limit);
  return limit < 0;
}

}  // namespace stillrun
