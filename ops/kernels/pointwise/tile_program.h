#pragma once

#include <cstring>

#include "ops/kernels/pointwise/elementwise.h"
#include "ops/kernels/pointwise/elementwise_loops.h"

namespace stillrun::kernels {

/// How a tile of an operand reaches the operators.
enum class Access : uint8_t {
  Direct,  ///< It is adjacent floats, used where they lie.
  Scalar,  ///< It is one value, spread over a group of vectors in scratch.
  Staged,  ///< It is copied to or from a slot in scratch.
};

/// An elementwise program with a place for each value, ready to run on one tile after another.
class TileProgram {
 public:
  /// An offset from one of the bases of `run`.
  struct Place {
    uint32_t base = kScratch;
    uint32_t offset = 0;
    bool is_scalar = false;
  };

  enum Base : uint32_t { kScratch, kConstants, kFirstOperand };

  /// `access` covers the inputs and then the outputs. A slot holds `slot_floats`.
  TileProgram(const Program& program, std::span<const Access> access, int64_t slot_floats,
              const ElementwiseLoops& loops);

  /// Where in scratch an operand that is not direct must be put, or is found afterwards.
  uint32_t staging_offset(size_t operand) const { return operands_[operand].offset; }

  int64_t scratch_floats() const { return scratch_floats_; }

  /// `bases` holds the scratch, room for the constants' address, and the tile of each direct operand.
  void run(float** bases, int64_t count, int64_t row_length) const {
    bases[kConstants] = const_cast<float*>(reinterpret_cast<const float*>(constants_.data()));
    const int64_t padded_count = (count + lanes_ - 1) & -lanes_;
    OpCall call;
    call.row_length = row_length;
    for (const Step& step : steps_) {
#pragma GCC unroll 4
      for (int i = 0; i < kMaxArity; ++i) {
        call.operands[i] = bases[step.operands[i].base] + step.operands[i].offset;
      }
      std::memcpy(call.steps, step.steps.data(), sizeof call.steps);
      call.out = bases[step.out.base] + step.out.offset;
      call.count = step.may_pad ? padded_count : count;
      step.loop(call);
    }
  }

 private:
  struct Step {
    OpLoop loop;
    std::array<Place, kMaxArity> operands;
    std::array<int64_t, kMaxArity> steps;
    Place out;
    bool may_pad;  ///< It touches only our own memory, so it can finish with a whole vector.
  };

  struct alignas(64) Constant {
    std::array<float, kMaxGroup> lanes;
  };

  Place reserve(int64_t floats);
  Place add_constant(float value);
  void add_step(OpLoop loop, std::span<const Place> operands, Place out, bool along_rows = false);

  int64_t lanes_;
  int64_t scratch_floats_ = 0;
  c10::SmallVector<Place, 6> operands_;
  c10::SmallVector<Step, 2> steps_;
  std::vector<Constant> constants_;
};

}  // namespace stillrun::kernels
