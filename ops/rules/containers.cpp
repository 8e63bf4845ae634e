// Lists, tuples and dicts hold hollow tensors as well as real ones, so their own operators are their rules.

#include "ops/lowering/registry.h"

namespace stillrun::ops {
namespace {

/// Two arguments may be one tensor, which their stand-ins do not tell.
void identity(Call& call) {
  require(call[0].isNone() || call[1].isNone(), "it compares by identity with something other than None");
  call.replay();
}

}  // namespace

void add_container_rules(Registry& registry) {
  registry.add({"prim::ListConstruct",
                "prim::ListUnpack",
                "prim::TupleConstruct",
                "prim::TupleUnpack",
                "prim::TupleIndex",
                "prim::TupleSlice",
                "prim::DictConstruct",
                "prim::isinstance",
                "append",
                "extend",
                "insert",
                "pop",
                "reverse",
                "_set_item",
                "__getitem__",
                "__contains__",
                "len",
                "keys",
                "values",
                "items"},
               dataless());

  registry.add({"__is__", "__isnot__"}, {Tier::Planning, identity});
}

}  // namespace stillrun::ops
