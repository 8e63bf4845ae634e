#include "ops/kernels/reduction/reduce.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

using enum Reduce::Kind;

/// Reduces the last dimension of `x`.
Problem reduce(Reduce::Kind kind, const at::Tensor& x, const at::Tensor& out) {
  const Reduce work{kind,       dims(out.sizes()), dims(x.select(-1, 0).strides()), dims(out.strides()),
                    x.size(-1), x.stride(-1)};
  const auto eager = [kind, x = x.to(at::kDouble)] {
    return Tensors{kind == Sum    ? x.sum(-1)
                   : kind == Mean ? x.mean(-1)
                   : kind == Max  ? x.amax(-1)
                   : kind == Min  ? x.amin(-1)
                                  : x.norm(2, -1)};
  };
  return {[work](Target target) { return make_kernel(work, target); },
          {x},
          {out},
          eager,
          kind == Max || kind == Min ? 0 : 1e-6};
}

}  // namespace

void add_reduce_cases(Cases& cases) {
  cases.push_back({"reduce/rows", [] { return reduce(Mean, random({128, 384}), random({128})); }, true});
  cases.push_back({"reduce/columns", [] { return reduce(Mean, random({384, 128}, {1, 0}), random({384})); }, true});

  constexpr std::array kNames{"sum", "mean", "max", "min", "norm"};
  for (const Reduce::Kind kind : {Sum, Mean, Max, Min, Norm}) {
    const auto add = [&](const std::string& name, const std::function<at::Tensor()>& input,
                         std::vector<int64_t> layout = {}) {
      cases.push_back({c10::str("reduce/", kNames[static_cast<int>(kind)], "/", name), [=] {
                         const at::Tensor x = input();
                         return reduce(kind, x, random(x.select(-1, 0).sizes(), layout, 1));
                       }});
    };
    for (const auto& sizes : std::vector<std::vector<int64_t>>{{2, 5, 1}, {2, 3, 7}, {3, 149, 77}, {1, 301, 2100}}) {
      const std::string size = c10::str(at::IntArrayRef(sizes));
      add("rows" + size, [=] { return random(sizes); });
      add("columns" + size, [=] { return random(sizes, {0, 2, 1}); });
      add("columns_to_strided" + size, [=] { return random(sizes, {2, 0, 1}, 1); }, {1, 0});
      add("strided" + size, [=] { return random({sizes[0], sizes[1], sizes[2], 2}).select(3, 1); });
    }
    add("to_rank_0", [] { return random({45}).add_(3); });
    for (const std::vector<int64_t>& layout : {std::vector<int64_t>{0, 1}, {1, 0}}) {
      // One chain of float additions would be off by a hundredth.
      add("long", [=] { return random({2, 1 << 19}, layout).fill_(0.1); });
      add("special", [=] {
        const at::Tensor x = random({75, 75}, layout);
        x.diagonal().slice(0, 0, 75, 2).fill_(NAN);
        x[1][5] = INFINITY;
        x[3] = -INFINITY;
        return x;
      });
    }
  }
}

}  // namespace stillrun::kernels::testing
