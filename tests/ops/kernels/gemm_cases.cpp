#include "ops/kernels/product/gemm.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

enum class Ending { None, Bias, Relu, Gelu, LeakyInPlace, Everything };

/// `a` and `b` are broadcast to the batch of `out`.
Problem product(at::Tensor a, at::Tensor b, const at::Tensor& out, bool constant_b, Ending ending) {
  const int64_t n = out.size(-1), depth = a.size(-1);
  const auto strides_in_batch = [&](const at::Tensor& x) {
    std::vector<int64_t> sizes = out.sizes().vec();
    std::copy(x.sizes().end() - 2, x.sizes().end(), sizes.end() - 2);
    return dims(x.expand(sizes).strides());
  };
  Gemm work{dims(out.sizes()), depth, strides_in_batch(a), strides_in_batch(b), dims(out.strides()), constant_b};

  Epilogue& epilogue = work.epilogue;
  const at::Tensor bias = ending == Ending::None ? at::Tensor() : random({n});
  at::Tensor scale, addend;
  if (ending == Ending::Relu || ending == Ending::Gelu) {
    epilogue.activation.op = &elementwise_op(ending == Ending::Relu ? "relu" : "gelu");
  } else if (ending == Ending::LeakyInPlace) {
    addend = out;
    epilogue.activation = {&elementwise_op("leaky_relu"), {0.25F}};
  } else if (ending == Ending::Everything) {
    scale = random({n});
    addend = random({out.size(-2), n}, {}, 3).expand_as(out);
    epilogue = {.alpha = 0.5F, .beta = -2, .activation = {&elementwise_op("clamp"), {-30, 1}}};
  }
  epilogue.has_addend = addend.defined();
  if (addend.defined()) {
    epilogue.addend_strides = dims(addend.strides());
  }

  const auto eager = [=, buffer = at::empty(out.sizes())]() mutable {
    if (ending == Ending::None) {
      return Tensors{(a.dim() == 2 && b.dim() == 2 ? at::mm_out(buffer, a, b) : at::matmul(a, b))};
    }
    if (ending == Ending::Everything) {
      return Tensors{(0.5 * at::matmul(a, b) * scale + bias - 2 * addend).clamp(-30, 1)};
    }
    const at::Tensor y = out.dim() == 2 ? at::addmm_out(buffer, bias, a, b) : at::matmul(a, b) + bias;
    return Tensors{ending == Ending::Bias   ? y
                   : ending == Ending::Relu ? y.relu()
                   : ending == Ending::Gelu ? at::gelu(y)
                                            : at::leaky_relu(y + addend, 0.25)};
  };
  return {.make = [work](Target target) { return make_kernel(work, target); },
          .inputs = {a, b, scale, bias, addend},
          .outputs = {out},
          .eager = eager,
          .flops = 2.0 * static_cast<double>(out.numel() * depth)};
}

struct Size {
  int64_t m, n, depth;
};

enum class Source { Constant, ConstantRows, Rows, Transposed, Strided };

void add_matrix_case(Cases& cases, Size size, Source source, Ending ending, bool is_timed = false) {
  constexpr std::array kSources{"constant", "constant_rows", "rows", "transposed", "strided"};
  constexpr std::array kEndings{"plain", "bias", "relu", "gelu", "leaky_in_place", "everything"};
  const auto build = [=] {
    const auto [m, n, depth] = size;
    const int64_t gap = is_timed ? 0 : 1;
    const at::Tensor b = source == Source::Strided                                  ? random({depth, n, 2}).select(2, 1)
                         : source == Source::Rows || source == Source::ConstantRows ? random({depth, n}, {}, gap)
                                                                                    : random({depth, n}, {1, 0}, gap);
    return product(random({m, depth}, {}, gap), b, random({m, n}, {}, gap), source <= Source::ConstantRows, ending);
  };
  cases.push_back({c10::str("gemm/", size.m, "x", size.n, "x", size.depth, "/", kSources[static_cast<int>(source)], "/",
                            kEndings[static_cast<int>(ending)]),
                   build, is_timed});
}

void add_timed_cases(Cases& cases) {
  for (const Size size : {Size{1, 1, 51},
                          {20, 1, 51},
                          {1, 10, 128},
                          {1, 128, 128},
                          {1, 256, 64},
                          {2, 128, 128},
                          {3, 128, 128},
                          {4, 64, 64},
                          {16, 64, 64},
                          {32, 128, 97},
                          {16, 1536, 384},
                          {128, 384, 1536},
                          {128, 1536, 384},
                          {64, 1024, 1024},
                          {3136, 144, 24}}) {
    add_matrix_case(cases, size, Source::Constant, Ending::Bias, true);
  }
  add_matrix_case(cases, {16, 256, 64}, Source::Constant, Ending::Gelu, true);
  for (const Size size : {Size{1, 256, 256}, {16, 16, 16}, {64, 64, 64}, {256, 256, 256}}) {
    add_matrix_case(cases, size, Source::Rows, Ending::None, true);
    add_matrix_case(cases, size, Source::Transposed, Ending::None, true);
  }
}

void add_batch_cases(Cases& cases) {
  for (const Size size : {Size{1, 1, 32}, {9, 9, 16}, {1, 40, 7}, {5, 2, 33}, {14, 32, 70}}) {
    const auto add = [&](const char* name, auto build, bool is_timed = false) {
      cases.push_back({c10::str("gemm/", size.m, "x", size.n, "x", size.depth, "/", name),
                       [=] { return build(size.m, size.n, size.depth); }, is_timed});
    };
    using N = int64_t;
    add(
        "batch",
        [](N m, N n, N k) {
          return product(random({32, m, k}), random({32, k, n}, {0, 2, 1}), random({32, m, n}), false, Ending::None);
        },
        size.m == size.n);
    add("folded", [](N m, N n, N k) {
      return product(random({3, 5, m, k}), random({k, n}), random({3, 5, m, n}), true, Ending::LeakyInPlace);
    });
    add("unfoldable", [](N m, N n, N k) {
      return product(random({3, 50, m, k}, {2, 0, 1, 3}), random({k, n}), random({3, 50, m, n}, {}, 2), true,
                     Ending::Everything);
    });
    add("broadcast", [](N m, N n, N k) {
      return product(random({7, m, k}), random({30, 1, k, n}), random({30, 7, m, n}, {0, 2, 1, 3}), false,
                     Ending::Everything);
    });
  }
}

}  // namespace

void add_gemm_cases(Cases& cases) {
  add_timed_cases(cases);
  add_batch_cases(cases);

  // Every height of tile meets every width and kind of tail. The counts are coprime, so the rest varies beside them.
  constexpr std::array kDepths{1, 2, 3, 8, 17, 35, 66};
  int turn = 0;
  for (const int m : {1, 2, 3, 4, 5, 6, 7, 13, 25}) {
    for (const int n : {1, 2, 3, 8, 9, 16, 23, 32, 47, 64, 100, 128, 255}) {
      for (int repeat = 0; repeat < 2; ++repeat, ++turn) {
        add_matrix_case(cases, {m, n, kDepths[turn % 7]}, static_cast<Source>(turn % 5), static_cast<Ending>(turn % 6));
      }
    }
  }

  // Several blocks along each axis, and enough work for threads.
  for (const Size size : {Size{250, 70, 300}, {9, 131, 4200}, {2, 500, 4200}, {3000, 2, 70}, {19, 1100, 40}}) {
    for (const Source source : {Source::Constant, Source::Rows, Source::Transposed}) {
      add_matrix_case(cases, size, source, Ending::LeakyInPlace);
    }
  }

  for (const int64_t n : {1, 19}) {
    cases.push_back({c10::str("gemm/nan_passes_the_clamp/", n), [n] {
                       const at::Tensor a = random({3, 5});
                       a[1][2] = NAN;
                       return product(a, random({5, n}), random({3, n}), true, Ending::Relu);
                     }});
  }
}

}  // namespace stillrun::kernels::testing
