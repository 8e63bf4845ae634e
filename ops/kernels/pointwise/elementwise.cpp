#include "ops/kernels/pointwise/elementwise.h"

#include <algorithm>

#include "ops/kernels/integers.h"
#include "ops/kernels/loop_nest.h"
#include "ops/kernels/parallel.h"
#include "ops/kernels/pointwise/tile_program.h"

namespace stillrun::kernels {
namespace {

// Some ten slots and operands of this size stay in an L1 of 32 KB.
constexpr int64_t kTileFloats = 512;

constexpr int kElementBytes[] = {4, 8, 8, 4, 2, 1, 1, 1, 2, 2};

/// The iteration space as a nest of planes, each cut into tiles. The operands are the inputs, then the outputs.
struct Tiling {
  LoopNest planes;
  LoopNest::Loop rows, columns;
  int64_t tile_rows, tile_columns;
};

Tiling tile(const Elementwise& work) {
  const bool along_rows = !work.sizes.empty() && std::ranges::any_of(work.program.instructions, [](const auto& step) {
    return step.kind == Instruction::Kind::Apply && step.op->along_rows;
  });
  c10::SmallVector<const int64_t*, 8> strides;
  for (const auto& input : work.inputs) {
    strides.push_back(input.strides.data());
  }
  for (const auto& output : work.outputs) {
    strides.push_back(output.strides.data());
  }

  const size_t free_dims = work.sizes.size() - (along_rows ? 1 : 0);
  Tiling tiling{.planes = LoopNest({work.sizes.data(), free_dims}, strides)};
  tiling.planes.sort_by(work.inputs.size());
  tiling.planes.coalesce();
  if (along_rows) {
    tiling.columns.size = work.sizes.back();
    for (const int64_t* operand : strides) {
      tiling.columns.strides.push_back(operand[free_dims]);
    }
  } else {
    tiling.columns = tiling.planes.take_innermost();
  }
  tiling.rows = tiling.planes.take_innermost();

  const int64_t columns = tiling.columns.size;
  tiling.tile_columns = along_rows ? columns : std::min(columns, even_piece(columns, kTileFloats, kMaxGroup));
  tiling.tile_rows = std::clamp<int64_t>(kTileFloats / columns, 1, tiling.rows.size);
  return tiling;
}

Element element_of(const Elementwise& work, size_t operand) {
  return operand < work.inputs.size() ? work.inputs[operand].element
                                      : work.outputs[operand - work.inputs.size()].element;
}

c10::SmallVector<Access, 16> choose_access(const Elementwise& work, const Tiling& tiling) {
  c10::SmallVector<Access, 16> access;
  for (size_t i = 0; i < tiling.columns.strides.size(); ++i) {
    const auto steps_by = [&](int64_t step) {
      return (tiling.tile_columns == 1 || tiling.columns.strides[i] == step) &&
             (tiling.tile_rows == 1 || tiling.rows.strides[i] == step * tiling.tile_columns);
    };
    if (element_of(work, i) == Element::Float && steps_by(1)) {
      access.push_back(Access::Direct);
    } else {
      access.push_back(i < work.inputs.size() && steps_by(0) ? Access::Scalar : Access::Staged);
    }
  }
  return access;
}

class ElementwiseKernel final : public Kernel {
 public:
  ElementwiseKernel(const Elementwise& work, Target target)
      : loops_(loops_for<ElementwiseLoops>(target.isa)),
        tiling_(tile(work)),
        access_(choose_access(work, tiling_)),
        // Staging may write a vector past the tile.
        program_(work.program, access_, round_up(tiling_.tile_rows * tiling_.tile_columns, kLineFloats) + kLineFloats,
                 loops_),
        inputs_(work.inputs.size()),
        tiles_across_(ceil_div(tiling_.columns.size, tiling_.tile_columns)),
        tiles_down_(ceil_div(tiling_.rows.size, tiling_.tile_rows)),
        tiles_(tiling_.planes.iterations() * tiles_down_ * tiles_across_),
        task_bytes_(program_.scratch_floats() * sizeof(float) +
                    round_up((TileProgram::kFirstOperand + std::ssize(access_)) * sizeof(float*), 64)) {
    for (size_t i = 0; i < access_.size(); ++i) {
      elements_.push_back(element_of(work, i));
    }
    const auto vectors = static_cast<double>(tiles_ * ceil_div(tiling_.tile_rows * tiling_.tile_columns, loops_.lanes));
    tasks_ = task_count(target, tiles_, 2 * vectors * static_cast<double>(work.program.instructions.size()));
  }

  std::string_view name() const override { return "elementwise"; }
  size_t scratch_bytes() const override { return tasks_ * task_bytes_; }

  void run(const Operands& operands) const override {
    for_each_task(tasks_, tiles_, [&](int task, int64_t begin, int64_t end) {
      auto* scratch = reinterpret_cast<float*>(operands.scratch + task * task_bytes_);
      auto* bases = reinterpret_cast<float**>(scratch + program_.scratch_floats());
      bases[TileProgram::kScratch] = scratch;
      std::fill_n(bases + TileProgram::kFirstOperand, inputs_, nullptr);
      for (Position at = position(begin); begin < end; ++begin, advance(at)) {
        run_tile(operands, at, bases);
      }
    });
  }

 private:
  struct Position {
    int64_t plane = 0, row = 0, column = 0;
  };

  Position position(int64_t tile) const {
    if (tile == 0) {
      return {};
    }
    const int64_t band = tile / tiles_across_;
    return {band / tiles_down_, band % tiles_down_ * tiling_.tile_rows, tile % tiles_across_ * tiling_.tile_columns};
  }

  void advance(Position& at) const {
    at.column += tiling_.tile_columns;
    if (at.column >= tiling_.columns.size) {
      at = {at.plane, at.row + tiling_.tile_rows, 0};
    }
    if (at.row >= tiling_.rows.size) {
      at = {at.plane + 1, 0, 0};
    }
  }

  void run_tile(const Operands& operands, Position at, float** bases) const {
    const int64_t rows = std::min(tiling_.tile_rows, tiling_.rows.size - at.row);
    const int64_t columns = std::min(tiling_.tile_columns, tiling_.columns.size - at.column);
    const auto patch = [&](size_t i) {
      return Patch{rows, columns, tiling_.rows.strides[i], tiling_.columns.strides[i]};
    };
    const auto staging = [&](size_t i) { return bases[TileProgram::kScratch] + program_.staging_offset(i); };
    const bool is_whole = rows == tiling_.tile_rows && columns == tiling_.tile_columns;

    float** tiles = bases + TileProgram::kFirstOperand;
    for (size_t i = 0; i < access_.size(); ++i) {
      const auto element = static_cast<size_t>(elements_[i]);
      const int64_t offset = tiling_.planes.offset(at.plane, i) + at.row * tiling_.rows.strides[i] +
                             at.column * tiling_.columns.strides[i];
      auto* start = static_cast<std::byte*>(i < inputs_ ? operands.inputs[i] : operands.outputs[i - inputs_]);
      auto* tile = reinterpret_cast<float*>(start + offset * kElementBytes[element]);
      if (i >= inputs_ || access_[i] == Access::Direct) {
        tiles[i] = tile;
      } else if (tiles[i] != tile) {
        // A broadcast input stays staged for as long as the tiles read the same elements.
        const bool is_scalar = access_[i] == Access::Scalar;
        loops_.read[element](tile, is_scalar ? Patch{1, kGroupVectors * loops_.lanes, 0, 0} : patch(i), staging(i));
        tiles[i] = is_scalar || is_whole ? tile : nullptr;
      }
    }

    program_.run(bases, rows * columns, columns);

    for (size_t i = inputs_; i < access_.size(); ++i) {
      if (access_[i] == Access::Staged) {
        loops_.write[static_cast<size_t>(elements_[i])](staging(i), patch(i), tiles[i]);
      }
    }
  }

  const ElementwiseLoops& loops_;
  Tiling tiling_;
  c10::SmallVector<Access, 16> access_;
  c10::SmallVector<Element, 16> elements_;
  TileProgram program_;
  size_t inputs_;
  int64_t tiles_across_, tiles_down_, tiles_;
  size_t task_bytes_;
  int tasks_;
};

}  // namespace

KernelPtr make_kernel(const Elementwise& work, Target target) {
  return std::make_unique<ElementwiseKernel>(work, target);
}

}  // namespace stillrun::kernels
