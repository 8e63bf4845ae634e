#include "ops/kernels/movement/movement_loops.h"
#include "ops/kernels/simd/transpose.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

/// Copies a run of at least `Chunk` bytes, with a last chunk that overlaps the one before it.
template <int Chunk>
STILLRUN_INLINE void copy_in_chunks(const char* from, char* to, int64_t bytes) {
  for (int64_t i = 0; i < bytes - Chunk; i += Chunk) {
    __builtin_memcpy(to + i, from + i, Chunk);
  }
  __builtin_memcpy(to + bytes - Chunk, from + bytes - Chunk, Chunk);
}

STILLRUN_INLINE void copy_run(const char* from, char* to, int64_t bytes) {
  // Below this, the call of memcpy costs more than its better loop saves.
  constexpr int64_t kLongRun = 16 * sizeof(Vec);
  if (bytes >= kLongRun) {
    __builtin_memcpy(to, from, bytes);
  } else if (bytes >= 4 * kLanes) {
    copy_in_chunks<sizeof(Vec)>(from, to, bytes);
  } else if (bytes >= 16) {
    copy_in_chunks<16>(from, to, bytes);
  } else if (bytes >= 4) {
    copy_in_chunks<4>(from, to, bytes);
  } else {
    copy_in_chunks<1>(from, to, bytes);
  }
}

void copy_runs(const CopyPatch& from) {
  const CopyPatch patch = from;
  const int64_t bytes = patch.columns * patch.in_column_stride;
  for (int64_t row = 0; row < patch.rows; ++row) {
    copy_run(patch.in + row * patch.in_row_stride, patch.out + row * patch.out_row_stride, bytes);
  }
}

/// Calls `move(table, dense, bytes)` for each run. Single floats get a loop of their own.
template <class Move>
STILLRUN_INLINE void for_each_run(const Runs& from, Move move) {
  const Runs runs = from;
  const auto all = [&](int64_t bytes) __attribute__((always_inline)) {
    for (int64_t i = 0; i < runs.count; ++i) {
      move(runs.table + runs.offsets[i], runs.dense + i * runs.dense_step, bytes);
    }
  };
  runs.bytes == sizeof(float) ? all(sizeof(float)) : all(runs.bytes);
}

void read_runs(const Runs& runs) {
  for_each_run(runs, [](const char* table, char* dense, int64_t bytes) { copy_run(table, dense, bytes); });
}

void write_runs(const Runs& runs) {
  for_each_run(runs, [](char* table, const char* dense, int64_t bytes) { copy_run(dense, table, bytes); });
}

void add_runs(const Runs& runs) {
  for_each_run(runs, [](char* table, const char* dense, int64_t bytes) {
    auto* sums = reinterpret_cast<float*>(table);
    const auto* terms = reinterpret_cast<const float*>(dense);
    const int64_t count = bytes / 4;
    if (count == 1) {
      *sums += *terms;
      return;
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      store_up_to(sums + i, load_up_to(sums + i, count - i) + load_up_to(terms + i, count - i), count - i);
    }
  });
}

/// Weighs `Vectors` vectors, each of `lanes` lanes. Starting from -0 keeps an only tap exact.
template <int Vectors>
STILLRUN_INLINE void weigh_taps(const ResampledRuns& runs, int64_t output, int64_t at, int64_t lanes) {
  Vec sums[Vectors];
  STILLRUN_UNROLL
  for (Vec& sum : sums) {
    sum = splat(-0.0F);
  }
  for (int64_t tap = runs.starts[output]; tap < runs.starts[output + 1]; ++tap) {
    const float* in = runs.in + runs.sources[tap] * runs.in_step + at;
    const Vec weight = splat(runs.weights[tap]);
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[v] = fma(load_up_to(in + v * kLanes, lanes), weight, sums[v]);
    }
  }
  STILLRUN_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    store_up_to(runs.out + output * runs.out_step + at + v * kLanes, sums[v], lanes);
  }
}

void resample(const ResampledRuns& from) {
  const ResampledRuns runs = from;
  for (int64_t output = runs.begin; output < runs.end; ++output) {
    int64_t at = 0;
    for (; runs.length - at >= 4 * kLanes; at += 4 * kLanes) {
      weigh_taps<4>(runs, output, at, kLanes);
    }
    for (; at < runs.length; at += kLanes) {
      weigh_taps<1>(runs, output, at, runs.length - at);
    }
  }
}

void transpose_floats(const CopyPatch& patch) {
  const int64_t rows = patch.rows, columns = patch.columns;
  const int64_t in_stride = patch.in_column_stride / 4, out_stride = patch.out_row_stride / 4;
  const auto* in = reinterpret_cast<const float*>(patch.in);
  auto* out = reinterpret_cast<float*>(patch.out);
  for (int64_t row = 0; row < rows; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec block[kLanes];
      load_transposed(block, in + column * in_stride + row, in_stride, columns - column, rows - row);
      STILLRUN_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (row + i < rows) {
          store_up_to(out + (row + i) * out_stride + column, block[i], columns - column);
        }
      }
    }
  }
}

template <int Bytes>
void copy_strided(const CopyPatch& from) {
  const CopyPatch patch = from;
  for (int64_t row = 0; row < patch.rows; ++row) {
    const char* in = patch.in + row * patch.in_row_stride;
    char* out = patch.out + row * patch.out_row_stride;
    for (int64_t column = 0; column < patch.columns; ++column) {
      __builtin_memcpy(out + column * patch.out_column_stride, in + column * patch.in_column_stride, Bytes);
    }
  }
}

/// Reduces some vectors of columns over one bag. Starting from its first row keeps a bag of one exact.
template <int Vectors, class Index>
STILLRUN_INLINE void reduce_bag(const Bags& bags, const Index* indices, int64_t size, int64_t column, float* out) {
  const int64_t lanes = Vectors == 1 ? bags.width - column : kLanes;
  const auto read = [&](int64_t i, int v) __attribute__((always_inline)) {
    return load_up_to(bags.table + indices[i] * bags.row_stride + column + v * kLanes, lanes);
  };
  Vec totals[Vectors];
  STILLRUN_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    totals[v] = size == 0 ? Vec{} : read(0, v);
  }
  for (int64_t i = 1; i < size; ++i) {
    STILLRUN_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      totals[v] += read(i, v);
    }
  }
  const bool divides = bags.is_mean && size > 1;
  STILLRUN_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    store_up_to(out + column + v * kLanes, divides ? totals[v] / static_cast<float>(size) : totals[v], lanes);
  }
}

template <class Index>
void gather(const Bags& from, int64_t begin, int64_t end) {
  const Bags bags = from;
  const auto* starts = static_cast<const Index*>(bags.starts);
  const auto start_of = [&](int64_t bag) -> int64_t {
    return starts == nullptr ? bag * bags.bag_size : bag == bags.bag_count ? bags.index_count : starts[bag];
  };
  for (int64_t bag = begin; bag < end; ++bag) {
    const Index* indices = static_cast<const Index*>(bags.indices) + start_of(bag);
    const int64_t size = start_of(bag + 1) - start_of(bag);
    float* out = bags.out + bag * bags.out_stride;
    int64_t column = 0;
    for (; bags.width - column >= 8 * kLanes; column += 8 * kLanes) {
      reduce_bag<8>(bags, indices, size, column, out);
    }
    for (; bags.width - column >= 2 * kLanes; column += 2 * kLanes) {
      reduce_bag<2>(bags, indices, size, column, out);
    }
    for (; column < bags.width; column += kLanes) {
      reduce_bag<1>(bags, indices, size, column, out);
    }
  }
}

constexpr MovementLoops kLoops{
    .copy_runs = copy_runs,
    .transpose = transpose_floats,
    .copy_strided = {copy_strided<1>, copy_strided<2>, copy_strided<4>, copy_strided<8>, copy_strided<16>},
    .gather_int32 = gather<int32_t>,
    .gather_int64 = gather<int64_t>,
    .move_runs = {read_runs, write_runs, add_runs},
    .resample = resample,
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const MovementLoops& compiled_loops<MovementLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
