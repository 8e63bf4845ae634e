#pragma once

#include <unordered_map>

#include "ops/lowering/call.h"

namespace stillrun::ops {

/// The rules, by the name of the operator without "aten::". One rule serves all overloads but those with `out`.
class Registry {
 public:
  /// `Operator` says what the flags mean.
  struct Entry {
    Tier tier = Tier::Kernel;
    Rule rule;
    bool reads_no_data = false;
    bool takes_numbers = false;
    bool packs = false;
    FindPanels find_panels = nullptr;
    bool has_static_shapes = false;
  };

  /// Replaces any earlier entry of the same name.
  void add(std::initializer_list<std::string_view> names, const Entry& entry);

  /// Marks an operator whose results' shapes follow from its inputs' shapes. It need not have a rule.
  void add_static_shapes(std::string_view name);

  const std::unordered_map<c10::Symbol, Entry>& entries() const { return entries_; }

 private:
  std::unordered_map<c10::Symbol, Entry> entries_;
};

/// For an operator that touches no element, so that its own implementation is its rule.
inline Registry::Entry dataless() {
  return {.tier = Tier::Planning, .rule = &Call::replay, .reads_no_data = true};
}

inline Registry::Entry packing(Rule rule, FindPanels find_panels) {
  return {.rule = std::move(rule), .packs = true, .find_panels = find_panels};
}

// One for each file in ops/rules/.
void add_attention_rules(Registry& registry);
void add_container_rules(Registry& registry);
void add_convolution_rules(Registry& registry);
void add_copy_rules(Registry& registry);
void add_embedding_rules(Registry& registry);
void add_indexing_rules(Registry& registry);
void add_normalization_rules(Registry& registry);
void add_pointwise_rules(Registry& registry);
void add_pooling_rules(Registry& registry);
void add_product_rules(Registry& registry);
void add_rearranging_rules(Registry& registry);
void add_recurrent_rules(Registry& registry);
void add_reduction_rules(Registry& registry);
void add_resizing_rules(Registry& registry);
void add_static_shape_rules(Registry& registry);
void add_view_rules(Registry& registry);

}  // namespace stillrun::ops
