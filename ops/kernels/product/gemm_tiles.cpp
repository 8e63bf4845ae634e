#include <algorithm>

#include "ops/kernels/formats/panel_reader.h"
#include "ops/kernels/integers.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/product/gemm_kernels.h"

namespace stillrun::kernels {
namespace {

using enum GemmLoops::Operand;

/// Where the tiles find `b`.
enum class Panels : uint8_t { Prepacked, Widened, InPlace, InScratch };

/// A block of `b` stays in L2 while each strip of a block of rows passes over it, and the next is fetched meanwhile.
struct Blocking {
  int64_t rows, columns, depth;
};

// So many rows hide the cost of fetching or packing a block of `b`.
constexpr int64_t kBlockRows = 40 * kTileRows;

Panels choose_panels(const GemmLoops& loops, const Gemm& work, const TileLoops& tiles, Caches caches) {
  if (work.constant_b) {
    return work.encoding.format == Format::Float32 ? Panels::Prepacked : Panels::Widened;
  }
  // Packing pays when a block is read often and its rows lie so far apart that they collide in the cache.
  const bool is_readable = loops.columns.strides[kB] == 1 && loops.columns.size % tiles.lanes == 0;
  const bool is_cheap = loops.rows.size <= kTileRows || loops.depth * loops.b_depth_stride <= 2 * caches.l1;
  return is_readable && is_cheap ? Panels::InPlace : Panels::InScratch;
}

Blocking choose_blocking(const GemmLoops& loops, Panels panels, const TileLoops& tiles, Caches caches, int tasks) {
  const int64_t m = loops.rows.size, n = loops.columns.size;
  const int64_t width = tiles.width[std::min<int64_t>(m, kTileRows)];
  const bool reads_b_once = m <= kTileRows && panels != Panels::InScratch;

  Blocking block{.rows = even_piece(m, kBlockRows, kTileRows), .columns = round_up(n, width), .depth = loops.depth};
  if (panels == Panels::Widened) {
    // What is widened stays in L1, so it never travels to L2 and back.
    block.depth = even_piece(loops.depth, caches.l1 * 5 / 8 / width, kDepthUnit);
    block.columns = width;
  } else if (!reads_b_once) {
    // Two blocks take at most half of L2, which bounds the depth. A shallow one takes several tiles.
    block.depth = even_piece(loops.depth, caches.l2 / 4 / width);
    const int64_t floats = block_floats(tiles, caches, m, loops.depth * n, caches.l2 / 32);
    block.columns = even_piece(n, greater(floats / block.depth / width, 1) * width, width);
  }

  // With few blocks the tasks need equal numbers of them. Cutting the longer side shares the smaller operand.
  if (const int64_t shares = ceil_div(tasks, loops.batch.iterations()); shares > 1) {
    const auto share = [&](int64_t size, int64_t piece, int64_t unit) {
      return round_up(ceil_div(size, round_up(ceil_div(size, piece), shares)), unit);
    };
    if (n >= m) {
      block.columns = share(n, block.columns, width);
    } else {
      block.rows = share(m, block.rows, kTileRows);
    }
  }
  return block;
}

class TiledGemm final : public Kernel {
 public:
  TiledGemm(GemmLoops loops, const Gemm& work, Target target)
      : tiles_(loops_for<TileLoops>(target.isa)),
        loops_(std::move(loops)),
        finish_(make_finish(work.epilogue, target.isa)),
        panels_(choose_panels(loops_, work, tiles_, target.caches)) {
    if (work.constant_b) {
      reader_.emplace(panels_of(work), work.encoding, target.isa);
    }
    const int64_t m = loops_.rows.size, n = loops_.columns.size, batch = loops_.batch.iterations();
    // Two FMAs issue in a cycle, and with few rows the wait for `b` counts like some four more.
    const double cycles = static_cast<double>(batch * (m + 4)) * static_cast<double>(ceil_div(n, tiles_.lanes)) *
                          static_cast<double>(loops_.depth + 8) / 2;
    // A model with weights of this size has too many for the caches, and a core reads memory at about a float a cycle.
    const bool streams = work.constant_b && n * loops_.depth > target.caches.l2 / 4;
    tasks_ =
        task_count(target, batch * m * n, streams ? std::max(cycles, static_cast<double>(n * loops_.depth)) : cycles);
    block_ = choose_blocking(loops_, panels_, tiles_, target.caches, tasks_);
    row_blocks_ = ceil_div(m, block_.rows);
    column_blocks_ = ceil_div(n, block_.columns);
    blocks_ = batch * row_blocks_ * column_blocks_;
    tasks_ = static_cast<int>(std::min<int64_t>(tasks_, blocks_));

    const int64_t padded_columns = round_up(std::min(n, block_.columns), kPanelColumns);
    panel_floats_ = reader_                        ? reader_->scratch_floats(padded_columns, block_.depth)
                    : panels_ == Panels::InScratch ? round_up(block_.depth * padded_columns, kLineFloats)
                                                   : 0;
    task_floats_ =
        panel_floats_ + (block_.depth < loops_.depth ? round_up(block_.rows * block_.columns, kLineFloats) : 0);
  }

  std::string_view name() const override { return reader_ ? "packed_gemm" : "gemm"; }
  size_t scratch_bytes() const override { return tasks_ * task_floats_ * sizeof(float); }

  std::optional<Packing> packing() const override { return reader_ ? std::optional(reader_->packing()) : std::nullopt; }

  bool skips_rows() const override { return reader_.has_value(); }

  void run(const Operands& operands) const override {
    const bool skips = operands.rows && skips_rows();
    const int64_t rows = skips ? std::ssize(*operands.rows) : loops_.rows.size;
    const int64_t block_rows = skips ? lesser(even_piece(rows, block_.rows, kTileRows), block_.rows) : block_.rows;
    const int64_t row_blocks = skips ? ceil_div(rows, block_rows) : row_blocks_;
    for_each_task(tasks_, skips ? row_blocks * column_blocks_ : blocks_, [&](int task, int64_t begin, int64_t end) {
      float* scratch = reinterpret_cast<float*>(operands.scratch) + task * task_floats_;
      for (int64_t block = begin; block < end; ++block) {
        const int64_t band = column_blocks_ == 1 ? block : block / column_blocks_;
        const int64_t matrix = row_blocks == 1 ? band : band / row_blocks;
        const int64_t row = (band - matrix * row_blocks) * block_rows;
        const int64_t column = (block - band * column_blocks_) * block_.columns;
        const int32_t* listed = skips ? operands.rows->data() + row : nullptr;
        for (int64_t k = 0; k < loops_.depth; k += block_.depth) {
          multiply_block(operands, {matrix, skips ? 0 : row, column, k}, lesser(block_rows, rows - row), listed,
                         scratch);
        }
      }
    });
  }

 private:
  struct Corner {
    int64_t matrix, row, column, k;
  };

  Matrix matrix_b(const float* data, int64_t depth, int64_t columns) const {
    return {data, depth, columns, loops_.b_depth_stride, loops_.columns.strides[kB]};
  }

  /// Points the strip at a block of `b`, packing it if need be.
  void provide_b(Strip& strip, const float* b, Corner at, int64_t depth, float* scratch) const {
    strip.b_step = kPanelColumns;
    if (reader_) {
      const PanelView block = reader_->read(b, {0, at.column, strip.end, at.k, depth}, scratch);
      strip.b = block.data;
      strip.panel_stride = block.stride;
      return;
    }
    b += loops_.batch.offset(at.matrix, kB) + at.k * loops_.b_depth_stride + at.column * loops_.columns.strides[kB];
    if (panels_ == Panels::InPlace) {
      strip.b = b;
      strip.b_step = loops_.b_depth_stride;
      strip.panel_stride = kPanelColumns;
    } else {
      strip.b = scratch;
      strip.panel_stride = depth * kPanelColumns;
      tiles_.pack(matrix_b(b, depth, strip.end), scratch, strip.panel_stride);
    }
  }

  /// Of so many rows from the corner on, or of those that are `listed` unless that is null.
  void multiply_block(const Operands& operands, Corner at, int64_t rows, const int32_t* listed, float* scratch) const {
    static constexpr Finish kPlainStore;
    const EpilogueOperands call(operands);
    const Segment segment{.a_offset = at.k, .b_offset = 0, .depth = std::min(block_.depth, loops_.depth - at.k)};
    const bool is_last = at.k + segment.depth == loops_.depth;
    const auto corner = [&](auto* data, size_t operand) {
      return data == nullptr ? data
                             : data + loops_.batch.offset(at.matrix, operand) + at.row * loops_.rows.strides[operand] +
                                   (operand == kA ? 0 : at.column);
    };

    Strip strip;
    strip.begin = 0;
    strip.end = std::min(block_.columns, loops_.columns.size - at.column);
    strip.segments = &segment;
    strip.segment_count = 1;
    strip.partial_stride = block_.columns;
    strip.finish = is_last ? &finish_ : &kPlainStore;
    strip.scale = is_last ? corner(call.scale, kColumn) : nullptr;
    strip.bias = is_last ? corner(call.bias, kColumn) : nullptr;
    provide_b(strip, call.right, at, segment.depth, scratch);

    // The sums wait in scratch between blocks of the depth, since the output may hold the addend.
    float* const partial = scratch + panel_floats_;
    const float* const a = corner(call.left, kA);
    const float* const addend = is_last ? corner(call.addend, kAddend) : nullptr;
    float* const out = is_last ? corner(call.out, kOut) : partial;
    const int64_t a_stride = loops_.rows.strides[kA], addend_stride = loops_.rows.strides[kAddend];
    const int64_t out_stride = is_last ? loops_.rows.strides[kOut] : block_.columns;

    // Each strip fetches its share of the next block of weights.
    const int64_t strips = ceil_div(rows, kTileRows);
    Lookahead ahead;
    if (reader_ && strips > 1 && (!is_last || at.column + strip.end < loops_.columns.size)) {
      const PanelReader::Block next{0, at.column + (is_last ? strip.end : 0), strip.end,
                                    is_last ? 0 : at.k + segment.depth, segment.depth};
      ahead = reader_->lookahead(tiles_, call.right, next, rows);
    }
    for (int64_t row = 0, index = 0; index < strips; ++index) {
      const int64_t height = strip_height(rows - row);
      strip.addend[0] = nullptr;
      for (int64_t i = 0; i < height; ++i) {
        const auto offset = [&](size_t operand, int64_t stride) {
          return listed != nullptr ? loops_.all_rows.offset(listed[row + i], operand) : (row + i) * stride;
        };
        strip.a[i] = a + offset(kA, a_stride);
        strip.out[i] = out + (is_last ? offset(kOut, out_stride) : (row + i) * out_stride);
        if (addend != nullptr) {
          strip.addend[i] = addend + offset(kAddend, addend_stride);
        }
      }
      strip.partial = at.k == 0 ? nullptr : partial + row * block_.columns;
      ahead.aim(strip, index);
      tiles_.multiply[height](strip);
      row += height;
    }
  }

  const TileLoops& tiles_;
  GemmLoops loops_;
  Finish finish_;
  Panels panels_;
  std::optional<PanelReader> reader_;  // Of a constant `b`.
  Blocking block_;
  int64_t row_blocks_, column_blocks_, blocks_;
  int64_t panel_floats_, task_floats_;
  int tasks_;
};

}  // namespace

KernelPtr make_tiled_gemm(GemmLoops loops, const Gemm& work, Target target) {
  return std::make_unique<TiledGemm>(std::move(loops), work, target);
}

}  // namespace stillrun::kernels
