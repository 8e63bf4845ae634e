#include "runtime/plan/index_table.h"

#include <gtest/gtest.h>

namespace stillrun {
namespace {

using c10::IValue;
using c10::ivalue::Tuple;

/// `(1, [2, last], {key: 4})`
IValue nested(const std::string& key = "a", int64_t last = 3) {
  c10::Dict<std::string, int64_t> dict;
  dict.insert(key, 4);
  return Tuple::create(1, std::vector<int64_t>{2, last}, dict);
}

IndexTable table_of(const IValue& value) {
  IndexTable table;
  table.add(value, [](IndexTable::Id, const IValue&) { return true; });
  return table;
}

TEST(IndexTable, NumbersInPreOrder) {
  const IndexTable table = table_of(nested());
  EXPECT_EQ(table.size(), 7U);
  EXPECT_TRUE(std::ranges::equal(table.children(0), std::vector<IndexTable::Id>{1, 2, 5}));
  EXPECT_TRUE(std::ranges::equal(table.children(2), std::vector<IndexTable::Id>{3, 4}));
  EXPECT_TRUE(table.children(1).empty());
}

TEST(IndexTable, MatchesNestingAndKeysButNotLeaves) {
  const IndexTable table = table_of(nested());
  std::vector<const IValue*> found(table.size());
  const IValue other = nested("a", 9);
  ASSERT_TRUE(table.match(0, other, found.data()));
  EXPECT_EQ(found[4]->toInt(), 9);
  EXPECT_FALSE(table.match(0, nested("b"), found.data()));
  EXPECT_FALSE(table.match(0, Tuple::create(1, std::vector<int64_t>{2, 3}), found.data()));
}

TEST(IndexTable, BuildsContainersFromTheirChildren) {
  const IndexTable table = table_of(nested());
  std::vector<IValue> values{{}, 1, {}, 2, 8, {}, 4};
  for (const IndexTable::Id id : {5, 2, 0}) {
    values[id] = table.build(id, values);
  }
  EXPECT_TRUE(values[0] == nested("a", 8));
}

TEST(IndexTable, LimitsTheDepth) {
  IValue value = 0;
  for (int depth = 0; depth < kMaxNesting; ++depth) {
    value = Tuple::create(std::vector<IValue>{value});
  }
  EXPECT_EQ(table_of(value).size(), 65U);
  EXPECT_THROW(table_of(Tuple::create(std::vector<IValue>{value})), c10::ValueError);
}

}  // namespace
}  // namespace stillrun
