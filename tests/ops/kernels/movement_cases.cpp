#include "ops/kernels/movement/movement.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

/// Takes the layouts from `in_like` and `out_like`.
Problem copy(at::ScalarType type, const at::Tensor& in_like, const at::Tensor& out_like) {
  const auto fresh = [type](const at::Tensor& like) {
    return guarded(at::empty_strided(like.sizes(), like.strides(), type).copy_(at::randint(100, like.sizes())));
  };
  const at::Tensor out = fresh(out_like), in = fresh(in_like).expand_as(out);
  const Copy work{dims(out.sizes()), dims(in.strides()), dims(out.strides()), static_cast<int>(in.element_size())};
  return {[work](Target target) { return make_kernel(work, target); },
          {in},
          {out},
          [=] { return Tensors{in.clone(at::MemoryFormat::Contiguous)}; },
          0};
}

/// With a `bag_size` of 0 the bags have random sizes, some of them 0.
Problem gather(Gather::Kind kind, int64_t width, int64_t bags, int64_t bag_size, at::ScalarType index_type) {
  const at::Tensor table = random({50, width}, {}, 2), out = random({bags, width}, {}, 1);
  const at::Tensor sizes = bag_size == 0 ? at::randint(4, {bags}, at::kLong) : at::full({bags}, bag_size, at::kLong);
  sizes[-1] = std::max<int64_t>(bag_size, 1);
  const at::Tensor indices = guarded(at::randint(50, {sizes.sum().item<int64_t>()}, index_type));
  indices[0] = 49;
  const at::Tensor starts = guarded((sizes.cumsum(0) - sizes).to(index_type));
  const Gather work{kind, 50,       width,         table.stride(0),       indices.numel(),
                    bags, bag_size, out.stride(0), index_type == at::kInt};
  return {[work](Target target) { return make_kernel(work, target); },
          bag_size == 0 ? Tensors{table, indices, starts} : Tensors{table, indices},
          {out},
          [=] {
            return Tensors{std::get<0>(at::embedding_bag(table, indices, starts, false, kind == Gather::Kind::Mean))};
          },
          bag_size == 1 ? 0 : 1e-6};
}

void add_copy_cases(Cases& cases) {
  cases.push_back({"copy/tiny", [] { return copy(at::kFloat, random({16}), random({16})); }, true});
  cases.push_back({"copy/transpose",
                   [] {
                     return copy(at::kFloat, random({196, 384}, {1, 0}), random({196, 384}));
                   },
                   true});
  for (const at::ScalarType type : {at::kByte, at::kShort, at::kFloat, at::kLong, at::kComplexDouble}) {
    cases.push_back({c10::str("copy/rank_0/", type), [=] { return copy(type, random({}), random({})); }});
    for (const auto& sizes :
         std::vector<std::vector<int64_t>>{{1, 1, 1}, {2, 5, 3}, {3, 17, 21}, {3, 131, 70}, {2, 2, 41001}}) {
      const auto add = [&](const char* name, std::function<at::Tensor()> in, int64_t gap) {
        cases.push_back({c10::str("copy/", name, "/", type, at::IntArrayRef(sizes)),
                         [=] { return copy(type, in(), random(sizes, {}, gap)); }});
      };
      add(
          "dense", [=] { return random(sizes); }, 0);
      add(
          "rows", [=] { return random(sizes); }, 1);
      add(
          "transposed",
          [=] {
            return random(sizes, {0, 2, 1});
          },
          1);
      add(
          "reversed",
          [=] {
            return random(sizes, {2, 1, 0});
          },
          0);
      add(
          "broadcast",
          [=] {
            return random({sizes[1], 1});
          },
          0);
    }
  }
}

void add_gather_cases(Cases& cases) {
  cases.push_back({"gather/bags", [] { return gather(Gather::Kind::Sum, 16, 32, 4, at::kLong); }, true});
  cases.push_back({"gather/threads", [] { return gather(Gather::Kind::Sum, 300, 1000, 0, at::kLong); }});
  for (const int64_t width : {1, 16, 37, 171}) {
    for (const int64_t bag_size : {0, 1, 3}) {
      for (const Gather::Kind kind : {Gather::Kind::Sum, Gather::Kind::Mean}) {
        for (const at::ScalarType type : {at::kInt, at::kLong}) {
          cases.push_back(
              {c10::str("gather/", width, "/", bag_size, kind == Gather::Kind::Sum ? "/sum/" : "/mean/", type),
               [=] { return gather(kind, width, 23, bag_size, type); }});
        }
      }
    }
  }
}

}  // namespace

void add_movement_cases(Cases& cases) {
  add_copy_cases(cases);
  add_gather_cases(cases);
}

}  // namespace stillrun::kernels::testing
