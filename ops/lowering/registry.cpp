#include "ops/lowering/registry.h"

#include <algorithm>

namespace stillrun::ops {
namespace {

c10::Symbol symbol(std::string_view name) {
  const std::string text(name);
  return name.find("::") == std::string_view::npos ? c10::Symbol::aten(text) : c10::Symbol::fromQualString(text);
}

const Registry& registry() {
  static const Registry all = [] {
    Registry result;
    // Pointwise rules come first, since they claim all that ATen tags as such, and a later rule replaces an earlier.
    // The list of static shapes comes last, since it marks the entries of the others.
    for (const auto add : {add_pointwise_rules, add_attention_rules, add_container_rules, add_copy_rules,
                           add_embedding_rules, add_indexing_rules, add_normalization_rules, add_product_rules,
                           add_recurrent_rules, add_reduction_rules, add_view_rules, add_convolution_rules,
                           add_pooling_rules, add_rearranging_rules, add_resizing_rules, add_static_shape_rules}) {
      add(result);
    }
    return result;
  }();
  return all;
}

/// These may return an input, or a view of one, though their schemas do not say so.
bool hides_alias(std::string_view name) {
  static constexpr std::string_view kNames[] = {"_unsafe_view",
                                                "atleast_1d",
                                                "atleast_2d",
                                                "atleast_3d",
                                                "broadcast_tensors",
                                                "cartesian_prod",
                                                "conj_physical",
                                                "data",
                                                "dequantize",
                                                "diff",
                                                "einsum",
                                                "meshgrid",
                                                "sum_to_size",
                                                "to_dense",
                                                "type_as",
                                                "unsafe_chunk",
                                                "unsafe_split",
                                                "unsafe_split_with_sizes",
                                                "as_tensor",
                                                "block_diag",
                                                "lift",
                                                "to_sparse"};
  return name.find("dropout") != std::string_view::npos || std::ranges::find(kNames, name) != std::end(kNames);
}

}  // namespace

void Registry::add(std::initializer_list<std::string_view> names, const Entry& entry) {
  for (const std::string_view name : names) {
    entries_[symbol(name)] = entry;
  }
}

void Registry::add_static_shapes(std::string_view name) {
  const Entry without_kernel{.tier = Tier::Aten, .rule = [](Call& /*call*/) { throw Declined(""); }};
  entries_.try_emplace(symbol(name), without_kernel).first->second.has_static_shapes = true;
}

void attach_rule(Operator& op) {
  if (op.name.is_aten() && hides_alias(op.name.toUnqualString())) {
    for (Operator::Access& access : op.access) {
      access.aliased = true;
    }
  }
  const auto entry = registry().entries().find(op.name);
  if (entry != registry().entries().end() &&
      !(op.schema && std::ranges::any_of(op.schema->arguments(), &c10::Argument::is_out))) {
    op.rule = entry->second.rule;
    op.reads_no_data = entry->second.reads_no_data;
    op.takes_numbers = entry->second.takes_numbers;
    op.packs = entry->second.packs;
    op.find_panels = entry->second.find_panels;
    op.has_static_shapes = entry->second.has_static_shapes;
  }
}

std::map<std::string, Tier> operator_tiers() {
  std::map<std::string, Tier> tiers;
  for (const auto& [name, entry] : registry().entries()) {
    tiers.emplace(name.toQualString(), entry.tier);
  }
  return tiers;
}

}  // namespace stillrun::ops
