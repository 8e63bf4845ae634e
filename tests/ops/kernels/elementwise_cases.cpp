#include "tests/ops/kernels/program_builder.h"

namespace stillrun::kernels::testing {
namespace {

using Sizes = std::vector<int64_t>;

Problem features(int64_t rows, int64_t width) {
  const at::Tensor input = random({rows, width}), mean = random({width}), spread = at::rand({width}) + 0.5;
  const at::Tensor decay = at::rand({rows, 1});
  ProgramBuilder p({rows, width});
  const auto x = p.apply("nan_to_num", {p.load(input), p.constant(0), p.constant(1e30F), p.constant(-1e30F)});
  const auto squashed = p.apply("mul", {p.apply("sign", {x}), p.apply("log1p", {p.apply("abs", {x})})});
  const auto scaled = p.apply("div", {p.apply("sub", {squashed, p.load(mean)}), p.load(spread)});
  const auto z = p.apply("clamp", {scaled, p.constant(-3), p.constant(3)});
  const auto chosen = p.apply("where", {p.apply("gt", {z, p.constant(0)}), p.apply("mul", {z, p.load(decay)}),
                                        p.apply("mul", {z, p.constant(0.1F)})});
  p.store(p.apply("add", {chosen, p.apply("mul", {p.apply("tanh", {z}), p.constant(0.5F)})}));
  return p.problem([=] {
    const at::Tensor x = input.nan_to_num(), z = ((x.sign() * x.abs().log1p() - mean) / spread).clamp(-3, 3);
    return Tensors{at::where(z > 0, z * decay, z * 0.1) + z.tanh() * 0.5};
  });
}

Problem lstm_cell(int64_t rows, int64_t width) {
  const Tensors gates = random({rows, 4 * width}).chunk(4, 1);
  const at::Tensor cell = random({rows, width});
  ProgramBuilder p({rows, width});
  const auto gate = [&](int i, std::string_view op) { return p.apply(op, {p.load(gates[i])}); };
  const auto c = p.apply("add", {p.apply("mul", {gate(1, "sigmoid"), p.load(cell)}),
                                 p.apply("mul", {gate(0, "sigmoid"), gate(2, "tanh")})});
  p.store(c);
  p.store(p.apply("mul", {gate(3, "sigmoid"), p.apply("tanh", {c})}));
  return p.problem([=] {
    const at::Tensor c = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
    return Tensors{c, gates[3].sigmoid() * c.tanh()};
  });
}

/// A residual sum, which is an output too, under a layer norm.
Problem residual_norm(const Sizes& sizes) {
  const at::Tensor a = random(sizes), b = random(sizes), weight = random(sizes.back()), bias = random(sizes.back());
  ProgramBuilder p(sizes);
  const auto sum = p.apply("add", {p.load(a), p.load(b)});
  const auto standard = p.apply("standardize", {sum, p.constant(1e-5F)});
  p.store(p.apply("add_scaled", {p.load(bias), standard, p.load(weight)}));
  p.store(sum);
  return p.problem([=] { return Tensors{at::layer_norm(a + b, sizes.back(), weight, bias), a + b}; }, 1e-5);
}

Problem along_rows(const std::string& op, const at::Tensor& x) {
  const bool is_norm = op == "standardize" || op == "rms_normalize";
  return single_op(op, is_norm ? Tensors{x, at::scalar_tensor(1e-5)} : Tensors{x}).problem([=] {
    const at::Tensor exact = x.to(at::kDouble);
    return Tensors{op == "softmax"       ? exact.softmax(-1)
                   : op == "log_softmax" ? exact.log_softmax(-1)
                   : op == "standardize" ? at::layer_norm(exact, x.size(-1))
                                         : at::rms_norm(exact, x.size(-1), {}, 1e-5)};
  });
}

Problem subtract(const at::Tensor& a, const at::Tensor& b, const at::Tensor& out) {
  ProgramBuilder p(out.sizes());
  p.store(p.apply("sub", {p.load(a), p.load(b)}), out);
  return p.problem([=] { return Tensors{(a.to(at::kFloat) - b.to(at::kFloat)).to(out.scalar_type()).expand_as(out)}; },
                   0);
}

Problem in_place(const at::Tensor& x) {
  ProgramBuilder p(x.sizes());
  const auto value = p.load(x);
  p.store(p.apply("sub", {p.apply("mul", {value, value}), value}), p.input(0));
  return p.problem([=] { return Tensors{x * x - x}; }, 0);
}

/// Results that are a load, a constant, and one value twice.
Problem plain_results(const Sizes& sizes) {
  const at::Tensor x = random(sizes);
  ProgramBuilder p(sizes);
  const auto value = p.load(x), negative = p.apply("neg", {value});
  for (const uint16_t result : {value, p.constant(2), negative, negative}) {
    p.store(result);
  }
  return p.problem([=] { return Tensors{x, at::full(sizes, 2.0), -x, -x}; }, 0);
}

/// Keeps many values alive at once, and then adds them up.
Problem many_live_values(const Sizes& sizes) {
  constexpr int kValues = 40;
  const at::Tensor x = random(sizes);
  ProgramBuilder p(sizes);
  std::vector<uint16_t> values{p.load(x)};
  for (int i = 1; i < kValues; ++i) {
    values.push_back(p.apply("add", {values.back(), p.constant(static_cast<float>(i))}));
  }
  p.store(std::accumulate(values.begin() + 1, values.end(), values[0], [&](uint16_t total, uint16_t value) {
    return p.apply("add", {total, value});
  }));
  return p.problem([=] { return Tensors{x * kValues + (kValues - 1) * kValues * (kValues + 1) / 6}; });
}

}  // namespace

void add_elementwise_cases(Cases& cases) {
  const auto add = [&](const std::string& name, std::function<Problem()> build, bool is_timed = false) {
    cases.push_back({"elementwise/" + name, std::move(build), is_timed});
  };
  add(
      "features", [] { return features(16, 256); }, true);
  add(
      "features_narrow", [] { return features(20, 50); }, true);
  add(
      "lstm_cell", [] { return lstm_cell(1, 64); }, true);
  add(
      "residual_norm_small",
      [] {
        return residual_norm({16, 64});
      },
      true);
  add(
      "residual_norm",
      [] {
        return residual_norm({128, 384});
      },
      true);
  add(
      "subtract_tiny", [] { return subtract(random({50}), random({50}), random({50})); }, true);
  add(
      "subtract", [] { return subtract(random({1 << 16}), random({1 << 16}), random({1 << 16})); }, true);
  add(
      "softmax_short",
      [] {
        return along_rows("softmax", random({64, 16}));
      },
      true);
  for (const char* op : {"relu", "exp", "log1p", "tanh", "sigmoid", "erf", "gelu"}) {
    add(
        op,
        [op] {
          const at::Tensor x = at::rand({2048});
          const std::map<std::string, at::Tensor (*)(const at::Tensor&)> eager{
              {"relu", at::relu},
              {"exp", at::exp},
              {"log1p", at::log1p},
              {"tanh", at::tanh},
              {"sigmoid", at::sigmoid},
              {"erf", at::erf},
              {"gelu", [](const at::Tensor& t) { return at::gelu(t); }}};
          return single_op(op, {x}).problem([x, function = eager.at(op)] { return Tensors{function(x)}; });
        },
        true);
  }

  add("rank_0", [] { return subtract(random({}), random({}), random({})); });
  add("rank_7", [] {
    return subtract(random({2, 1, 2, 1, 3, 1, 2}), random({3, 1, 2, 1, 2, 1}), random({2, 3, 2, 2, 3, 2, 2}));
  });
  for (const auto& [r, c] : std::vector<std::pair<int64_t, int64_t>>{
           {1, 1}, {1, 7}, {5, 1}, {3, 33}, {700, 3}, {37, 50}, {5, 257}, {67, 1301}}) {
    const auto sized = [&, r = r, c = c](const char* name, auto build) {
      add(c10::str(name, "/", r, "x", c), [=] { return build(r, c); });
    };
    using N = int64_t;
    sized("features", features);
    sized("lstm_cell", lstm_cell);
    sized("residual_norm", [](N r, N c) { return residual_norm({2, r, c}); });
    sized("plain_results", [](N r, N c) { return plain_results({r, c}); });
    sized("many_live_values", [](N r, N c) { return many_live_values({r, c}); });
    sized("in_place", [](N r, N c) { return in_place(random({r, c})); });
    sized("in_place_with_gaps", [](N r, N c) { return in_place(random({r, c}, {}, 3)); });
    sized("transposed", [](N r, N c) {
      return subtract(random({r, c}, {1, 0}), random({r, c}), random({r, c}, {}, 1));
    });
    sized("broadcast", [](N r, N c) {
      return subtract(random({3, 1, c}), random({r, 1}), random({3, r, c}, {2, 0, 1}));
    });
    sized("broadcast_planes", [](N r, N c) {
      return subtract(random({r, c}, {}, 2), random({3, 1, 1}), random({3, r, c}));
    });
    sized("strided_output", [](N r, N c) {
      return subtract(random({r, c}), random({}), random({r, c, 2}).select(2, 1));
    });
    for (const at::ScalarType type : {at::kDouble, at::kLong, at::kInt, at::kShort, at::kChar, at::kByte, at::kBool}) {
      const auto some = [type](N r, N c) { return at::randint(-200, 200, {r, c}).to(type); };
      sized(c10::toString(type), [=](N r, N c) { return subtract(some(r, c), some(r, 1), random({r, c})); });
    }
    sized("to_bool", [](N r, N c) {
      return subtract(at::randint(2, {r, c}), at::randint(2, {c}), guarded(at::ones({r, c}, at::kBool)));
    });
    for (const char* op : {"softmax", "log_softmax", "standardize", "rms_normalize"}) {
      sized(op, [op](N r, N c) { return along_rows(op, random({r, c})); });
      sized(op, [op](N r, N c) { return along_rows(op, random({2, r, c}, {2, 0, 1})); });
      sized(op, [op](N r, N c) { return along_rows(op, random({r, 1}).expand({r, c})); });
    }
  }
  for (const std::string op : {"softmax", "log_softmax", "standardize", "rms_normalize"}) {
    add(op + "/longest", [=] { return along_rows(op, random({2, 65536}) + 1); });
    add(op + "/special", [=] {
      at::Tensor x = random({5, 19}) * 30;
      x[0][3] = NAN;
      x[1][18] = INFINITY;
      x[2][0] = -INFINITY;
      x[3] = -INFINITY;
      return along_rows(op, x);
    });
  }
  add("standardize/far_from_zero", [] {
    Problem problem = along_rows("standardize", random({4, 999}) + 1e4);
    problem.tolerance = 2e-4;  // Half a unit in the last place of the mean, over the largest result.
    return problem;
  });
}

}  // namespace stillrun::kernels::testing
