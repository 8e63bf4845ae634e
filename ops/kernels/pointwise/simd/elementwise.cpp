#include "ops/kernels/pointwise/elementwise_ops.h"
#include "ops/kernels/simd/words.h"

namespace stillrun::kernels {
namespace STILLRUN_ISA {
namespace {

/// The compiler vectorises the inner loop, whose length is fixed, with the widening that each pair of types needs.
template <class From, class To>
STILLRUN_INLINE void convert(const From* __restrict from, int64_t from_stride, To* __restrict to, int64_t to_stride,
                             int64_t count) {
  constexpr int kChunk = 4 * kLanes;
  int64_t i = 0;
  if (from_stride == 1 && to_stride == 1) {
    for (; count - i >= kChunk; i += kChunk) {
      for (int j = 0; j < kChunk; ++j) {
        to[i + j] = static_cast<To>(from[i + j]);
      }
    }
  }
  for (; i < count; ++i) {
    to[i * to_stride] = static_cast<To>(from[i * from_stride]);
  }
}

template <class T>
void read(const void* source, const Patch& patch, float* to) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  for (int64_t row = 0; row < rows; ++row, to += columns) {
    const T* from = static_cast<const T*>(source) + row * row_stride;
    if (column_stride == 0) {
      const Vec value = splat(static_cast<float>(*from));
      _Pragma("GCC unroll 4") for (int64_t i = 0; i < columns; i += kLanes) {
        store(to + i, value);
      }
    } else {
      convert(from, column_stride, to, 1, columns);
    }
  }
}

void read_floats(const void* source, const Patch& patch, float* to) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  if (column_stride != 1) {
    return read<float>(source, patch, to);
  }
  for (int64_t row = 0; row < rows; ++row, to += columns) {
    const float* from = static_cast<const float*>(source) + row * row_stride;
    for (int64_t i = 0; i < columns; i += kLanes) {
      store(to + i, load_up_to(from + i, columns - i));
    }
  }
}

template <class T>
void write(const float* from, const Patch& patch, void* destination) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  for (int64_t row = 0; row < rows; ++row, from += columns) {
    convert(from, 1, static_cast<T*>(destination) + row * row_stride, column_stride, columns);
  }
}

void write_floats(const float* from, const Patch& patch, void* destination) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  if (column_stride != 1) {
    return write<float>(from, patch, destination);
  }
  for (int64_t row = 0; row < rows; ++row, from += columns) {
    map_row(from, static_cast<float*>(destination) + row * row_stride, columns, [](Vec x) { return x; });
  }
}

template <Vec (*kWiden)(Words)>
void read_halves(const void* source, const Patch& patch, float* to) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  for (int64_t row = 0; row < rows; ++row, to += columns) {
    const uint16_t* from = static_cast<const uint16_t*>(source) + row * row_stride;
    int64_t i = 0;
    for (; column_stride == 1 && columns - i >= kLanes; i += kLanes) {
      store(to + i, kWiden(load_halves(from + i, 1, kLanes)));
    }
    for (; i < columns; i += kLanes) {
      store(to + i, kWiden(load_halves(from + i * column_stride, column_stride, columns - i)));
    }
  }
}

template <Words (*kRound)(Vec)>
void write_halves(const float* from, const Patch& patch, void* destination) {
  const auto [rows, columns, row_stride, column_stride] = patch;
  for (int64_t row = 0; row < rows; ++row, from += columns) {
    uint16_t* to = static_cast<uint16_t*>(destination) + row * row_stride;
    for (int64_t i = 0; i < columns; i += kLanes) {
      store_halves(to + i * column_stride, column_stride, kRound(load_up_to(from + i, columns - i)), columns - i);
    }
  }
}

constexpr ElementwiseLoops kLoops{
    .lanes = kLanes,
    .ops = kOps,
    .op_count = sizeof kOps / sizeof kOps[0],
    .copy = loop_over([](Vec x) { return x; }),
    .read = {read_floats, read<double>, read<int64_t>, read<int32_t>, read<int16_t>, read<int8_t>, read<uint8_t>,
             read<uint8_t>, read_halves<from_bfloat16>, read_halves<from_float16>},
    .write = {write_floats, nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, write<bool>,
              write_halves<to_bfloat16>, write_halves<to_float16>},
};

}  // namespace
}  // namespace STILLRUN_ISA

template <>
const ElementwiseLoops& compiled_loops<ElementwiseLoops, kIsa>() {
  return STILLRUN_ISA::kLoops;
}

}  // namespace stillrun::kernels
