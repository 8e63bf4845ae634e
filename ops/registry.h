#pragma once

#include <unordered_map>

#include "ops/call.h"

namespace stillrun::ops {

/// The rules, by the name of the operator without "aten::". One rule serves all overloads but those with `out`.
class Registry {
 public:
  struct Entry {
    Rule rule;
    bool reads_no_data = false;
    bool takes_numbers = false;
    bool packs = false;
  };

  void add(std::initializer_list<std::string_view> names, const Rule& rule);

  /// Lets rules that are already added take a run-time number as their second argument.
  void allow_numbers(std::initializer_list<std::string_view> names);

  /// For rules whose steps may take a constant matrix or filter in packed form.
  void add_packing(std::initializer_list<std::string_view> names, const Rule& rule);

  /// For operators that touch no element, so that their own implementation is their rule.
  void add_dataless(std::initializer_list<std::string_view> names);

  const std::unordered_map<c10::Symbol, Entry>& entries() const { return entries_; }

 private:
  std::unordered_map<c10::Symbol, Entry> entries_;
};

// One for each file in ops/rules/.
void add_attention_rules(Registry& registry);
void add_container_rules(Registry& registry);
void add_copy_rules(Registry& registry);
void add_embedding_rules(Registry& registry);
void add_indexing_rules(Registry& registry);
void add_normalization_rules(Registry& registry);
void add_pointwise_rules(Registry& registry);
void add_product_rules(Registry& registry);
void add_recurrent_rules(Registry& registry);
void add_reduction_rules(Registry& registry);
void add_view_rules(Registry& registry);
void add_window_rules(Registry& registry);

}  // namespace stillrun::ops
