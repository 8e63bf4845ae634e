#include "runtime/weights/quantize.h"

#include "ops/kernels/integers.h"
#include "runtime/program/deep_copy.h"
#include "runtime/program/passes/passes.h"
#include "runtime/support/modes.h"
#include "runtime/support/settings.h"
#include "runtime/weights/ownership.h"
#include "runtime/weights/sharing.h"

namespace stillrun {
namespace {

using kernels::Encoding;
using kernels::Format;
using kernels::Recipe;
using Role = WeightStore::Role;

/// The activations that share a scale. A language model has a few huge ones, which would blur a whole row.
constexpr int64_t kGroup = 128;

/// Every layer adds about as much error, whatever its size. So int4 leaves the smallest at 8 bits: all those of at most
/// this many elements, which together are at most an eighth of the layers' weights.
int64_t largest_spared(const WeightStore& store) {
  std::map<int64_t, int64_t> by_size;
  int64_t total = 0;
  for (const auto& [part, role] : store.all_parts()) {
    const int64_t elements = role == Role::Table ? 0 : part.layout.elements();
    by_size[elements] += elements;
    total += elements;
  }
  int64_t largest = 0, spared = 0;
  for (const auto& [size, elements] : by_size) {
    spared += elements;
    largest = 8 * spared <= total ? size : largest;
  }
  return largest;
}

/// Training leaves small weights on the inputs that are large, and a run's grid of 16 values would round those to
/// nothing. So such an input is scaled down by its weights' energy, and they are scaled up. Empty if there is none.
std::vector<float> balancing_factors(Weight& weight, const Placement& part) {
  constexpr float kLeast = 1.0F / 16, kWorthAStep = 0.5F;
  const Weight::Lease lease = weight.lease();
  const auto* plain = static_cast<const std::byte*>(weight.storage().data()) + part.start();
  std::vector<float> factors = input_energies(part.layout, part.exact_encoding().format, plain), sorted = factors;
  const auto median = sorted.begin() + std::ssize(sorted) / 2;
  std::ranges::nth_element(sorted, median);
  for (float& factor : factors) {
    factor = factor < *median ? std::max(factor / *median, kLeast) : 1;
  }
  return std::ranges::min(factors) < kWorthAStep ? factors : std::vector<float>();
}

/// The nearest that the kernels can read.
Recipe adapted(Recipe recipe, const kernels::PanelLayout& layout, Role role) {
  Encoding& encoding = recipe.encoding;
  if (!encoding.is_integer()) {
    return {{encoding.format}};
  }
  if (encoding.format == Format::Int4 && layout.inputs % 4 != 0) {
    encoding.format = Format::Int8;
  }
  if (encoding.takes_quantized()) {
    encoding.is_smoothed = !recipe.factors.empty();
    encoding.group = role == Role::Filters || encoding.has_range() ? 0 : encoding.group;
    if (role != Role::Filters && encoding.group == 0 && layout.depth() > kernels::kLongestSum) {
      encoding = {encoding.format, encoding.inputs, kernels::kLongestSum, encoding.is_smoothed};
    }
    if (!is_valid(layout, encoding)) {
      recipe = {.encoding = {encoding.format}, .scales = std::move(recipe.scales)};
    }
  }
  const kernels::PanelParts parts(layout, recipe.encoding);
  const auto fits = [](const std::vector<float>& values, int64_t count) {
    return values.empty() || std::ssize(values) == count;
  };
  TORCH_CHECK(
      is_valid(layout, recipe.encoding) && fits(recipe.factors, layout.groups * layout.inputs) &&
          fits(recipe.means, layout.groups * layout.inputs) &&
          fits(recipe.scales, layout.groups * layout.columns * kernels::ceil_div(parts.depth, parts.scale_depth)),
      "stillrun: a bug. The recipe for a weight does not fit it");
  return recipe;
}

class WeightQuantizer {
 public:
  WeightQuantizer(const Program& source, Precision precision, std::span<const QuantSpec> specs)
      : precision_(precision) {
    std::vector<Graph> graphs = take_ownership(source, store_).methods;
    optimize(
        graphs, [&](const ops::Operator& op, ops::Stack& stack) { store_.evaluate(op, stack); }, /*verifies=*/false);
    for (const Graph& graph : graphs) {
      store_.add(flatten(graph), /*packs=*/true);
    }
    largest_spared_ = largest_spared(store_);
    for (const QuantSpec& one : specs) {
      specs_.emplace(one.weight.storage().unsafeGetStorageImpl(), &one);
    }
  }

  /// Null if the storage stays as it is.
  std::shared_ptr<Weight> quantize(const c10::Storage& storage) {
    const std::shared_ptr<Weight> weight = store_.find(store_.add(storage));
    std::map<Placement, Recipe> recipes;
    for (const auto& [part, role] : store_.parts_of(weight->storage())) {
      recipes[part] = adapted(recipe_for(storage, *weight, part, role), part.layout, role);
    }
    const auto is_float32 = [](const auto& entry) { return entry.second.encoding.format == Format::Float32; };
    const auto is_exact = [](const auto& entry) { return entry.second.encoding == entry.first.exact_encoding(); };
    if (weight->is_rounded() || std::ranges::any_of(recipes, is_float32) || std::ranges::all_of(recipes, is_exact)) {
      return nullptr;
    }
    return weight->rounded(recipes);
  }

 private:
  Recipe recipe_for(const c10::Storage& storage, Weight& weight, const Placement& part, Role role) const {
    const QuantSpec* found = nullptr;
    for (auto [entry, last] = specs_.equal_range(storage.unsafeGetStorageImpl()); entry != last; ++entry) {
      const QuantSpec& one = *entry->second;
      if (one.recipe.encoding.format == Format::Float32) {
        return {};
      }
      const bool fits = one.weight.storage_offset() == part.offset && one.weight.numel() == part.layout.elements() &&
                        (one.column_stride == part.layout.column_stride || part.layout.column_stride == 0);
      found = fits ? &one : found;
    }
    if (found) {
      Recipe recipe = found->recipe;
      recipe.encoding.format = role == Role::Table && recipe.scales.empty() ? Format::Int8 : recipe.encoding.format;
      return recipe;
    }
    if (precision_ == Precision::Float32 || precision_ == Precision::BFloat16) {
      return {precision_ == Precision::BFloat16 && part.dtype == c10::kFloat ? Encoding{Format::BFloat16}
                                                                             : part.exact_encoding()};
    }
    const bool is_sensitive = role == Role::Table || part.layout.elements() <= largest_spared_;
    const bool is_int4 = precision_ == Precision::Int4 && !is_sensitive;
    Recipe recipe{{is_int4 ? Format::Int4 : Format::Int8, Encoding::Inputs::Quantized, kGroup}};
    if (is_int4 && role == Role::Matrix && !weight.is_rounded()) {
      recipe.factors = balancing_factors(weight, part);
    }
    return recipe;
  }

  Precision precision_;
  WeightStore store_{/*will_pack=*/false};
  std::multimap<const c10::StorageImpl*, const QuantSpec*> specs_;
  int64_t largest_spared_ = 0;
};

}  // namespace

QuantizedProgram quantize(const Program& source, Precision precision, std::span<const QuantSpec> specs) {
  TORCH_CHECK_VALUE(
      precision == Precision::Float32 || source.precision == Precision::Float32 || precision == source.precision,
      "stillrun: the weights have been rounded to ", name(source.precision), " already. For ", name(precision),
      ", start from the original model");
  if (source.precision != Precision::Float32 || (precision == Precision::Float32 && specs.empty())) {
    return {source};
  }
  const OwnModes modes;
  WeightQuantizer quantizer(source, precision, specs);
  QuantizedProgram result;
  DeepCopy copy(on_new_storage([&](const c10::Storage& storage) {
    const std::shared_ptr<Weight> weight = quantizer.quantize(storage);
    if (weight) {
      offer_weight(result.weights.emplace_back(weight));
    }
    return weight ? weight->storage() : storage;
  }));
  result.program = copy_program(source, copy, copy);
  result.program.precision = precision;
  result.program.has_own_rounding = !specs.empty();
  return result;
}

}  // namespace stillrun
