#include "ops/kernels/movement/indexing.h"
#include "ops/kernels/product/grouped_gemm.h"
#include "tests/ops/kernels/cases.h"

namespace stillrun::kernels::testing {
namespace {

using Mode = Indexing::Mode;

/// Along axis 1. The last row is always among those picked, and some count from the end.
Problem indexing(Mode mode, int64_t count, int64_t width, at::ScalarType dtype, bool is_narrow) {
  constexpr int64_t kRows = 1100;
  const auto make = [&](int64_t rows) { return guarded(random({2, rows, width}).mul(20).abs().to(dtype)); };
  const at::Tensor table = make(kRows), dense = make(count), changed = make(kRows);
  at::Tensor rows =
      mode == Mode::Write ? at::randperm(kRows - 1).narrow(0, 0, count) : at::randint(kRows, {count}, at::kLong);
  rows[0] = kRows - 1;
  const at::Tensor index = guarded((rows - rows % 2 * kRows).to(is_narrow ? at::kInt : at::kLong));
  const Indexing work{.mode = mode,
                      .element_bytes = static_cast<int>(table.itemsize()),
                      .sizes = dims(dense.sizes()),
                      .dense_strides = dims(dense.strides()),
                      .table_axes = {0, -1, 2},
                      .table_sizes = dims(table.sizes()),
                      .table_strides = dims(table.strides()),
                      .new_table_strides = dims(changed.strides()),
                      .indices = {{{0, 1, 0}, is_narrow, 1}}};
  const auto eager = [=] {
    return Tensors{mode == Mode::Read    ? table.index_select(1, rows)
                   : mode == Mode::Write ? table.index_copy(1, rows, dense)
                                         : table.index_add(1, rows, dense)};
  };
  return {.make = [=](Target target) { return make_kernel(work, target); },
          .inputs = {table, mode == Mode::Read ? at::Tensor() : dense, index},
          .outputs = {mode == Mode::Read ? dense : changed},
          .eager = eager};
}

Problem grouped(const std::vector<int32_t>& ends, int64_t depth, int64_t columns, const std::vector<int64_t>& layout) {
  const int64_t count = ends.back() + 1;
  const at::Tensor rows = random({count, depth}, {}, 1), out = random({count, columns}, {}, 2);
  const at::Tensor matrices = random({std::ssize(ends), depth, columns}, layout);
  const GroupedGemm work{count, rows.stride(0), out.stride(0),
                         grouped_panels(dims(matrices.sizes()), dims(matrices.strides()))};
  const auto eager = [=] {
    const at::Tensor expected = at::zeros({count, columns});
    for (int64_t group = 0, first = 0; group < std::ssize(ends); first = ends[group++]) {
      expected.slice(0, first, ends[group]).copy_(rows.slice(0, first, ends[group]).mm(matrices[group]));
    }
    return Tensors{expected};
  };
  return {.make = [=](Target target) { return make_kernel(work, target); },
          .inputs = {rows, matrices, guarded(at::tensor(ends))},
          .outputs = {out},
          .eager = eager};
}

}  // namespace

void add_indexing_cases(Cases& cases) {
  for (const Mode mode : {Mode::Read, Mode::Write, Mode::Add}) {
    for (const int64_t width : {1, 3, 7, 37, 300}) {
      for (const at::ScalarType dtype : {at::kFloat, at::kByte, at::kDouble}) {
        if (mode != Mode::Add || dtype == at::kFloat) {
          cases.push_back({c10::str("indexing/", static_cast<int>(mode), "/", width, "/", dtype),
                           [=] { return indexing(mode, width == 3 ? 1 : 700, width, dtype, width == 7); }});
        }
      }
    }
  }
  for (const std::vector<int64_t>& layout : {std::vector<int64_t>{0, 1, 2}, {0, 2, 1}}) {
    cases.push_back({"grouped_gemm/narrow", [=] { return grouped({0, 1, 8, 8, 30}, 5, 3, layout); }});
    cases.push_back({"grouped_gemm/wide", [=] { return grouped({50, 53}, 130, 203, layout); }});
  }
}

}  // namespace stillrun::kernels::testing
