#pragma once

#include <c10/util/SmallVector.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ops/kernels/formats/encoding.h"
#include "ops/kernels/isa.h"

namespace at {
class Tensor;
}

namespace stillrun::kernels {

/// Sizes or strides, counted in elements.
using Dims = c10::SmallVector<int64_t, 5>;

/// The instruction set that ATen chose for this process, so `ATEN_CPU_CAPABILITY` is honoured.
Isa best_isa();
std::string_view name(Isa isa);

/// The floats that the data caches of one core hold.
struct Caches {
  int64_t l1, l2;

  static Caches of_this_cpu();
};

/// The instructions that an instruction set does not promise. Each serves only with the set that it extends.
struct Extensions {
  bool avx_vnni = false, avx512_vnni = false;
  bool arm_dot = false;
  bool bfloat16 = false;  ///< That of AVX-512, or Arm's.
  bool amx = false;       ///< For bytes and bfloat16, unless `STILLRUN_AMX` is 0.

  static Extensions of_this_cpu();
};

/// Where one way is quickest on the CPUs of one maker, and another on those of another.
enum class Vendor : uint8_t { Other, Amd, Intel };

Vendor vendor_of_this_cpu();

/// What a kernel is made for. It uses at most `threads` threads, and fewer when there is little work.
struct Target {
  Isa isa = best_isa();
  int threads = 1;
  Caches caches = Caches::of_this_cpu();
  Extensions extensions = Extensions::of_this_cpu();
  Vendor vendor = vendor_of_this_cpu();
};

/// The memory of one call. Each pointer is aligned to its element only, and nothing past an operand may be touched.
struct Operands {
  void* const* inputs = nullptr;
  void* const* outputs = nullptr;
  std::byte* scratch = nullptr;   ///< `scratch_bytes()` of them, aligned to 64, holding anything.
  at::Tensor* headers = nullptr;  ///< Kept by the frame between calls, for the kernels that call ATen.

  /// For a kernel that `skips_rows`: the only ones to compute, in rising order.
  std::optional<std::span<const int32_t>> rows;
};

/// The forms in which a kernel wants a constant input, each aligned to 64. The first that it has takes the place of
/// that input, and a second follows all the inputs.
struct Packing {
  size_t input = 1;
  std::optional<PanelLayout> panels;
  Encoding encoding;  ///< Of the panels, as the kernel was told.

  /// A form that only this kind of kernel reads, and that may suit one instruction set or one size.
  size_t derived_bytes = 0;
  std::vector<int64_t> derived_format;  ///< Equal formats derive the same bytes from one constant.
};

/// One operation with its sizes and strides fixed. It is immutable, and `run` allocates nothing.
class Kernel {
 public:
  Kernel() = default;
  Kernel(const Kernel&) = delete;
  Kernel& operator=(const Kernel&) = delete;
  virtual ~Kernel() = default;

  virtual void run(const Operands& operands) const = 0;

  /// What `explain` calls it.
  virtual std::string_view name() const = 0;

  /// Whether it takes a list of the rows of its output, numbered over all axes but the columns.
  virtual bool skips_rows() const { return false; }

  virtual size_t scratch_bytes() const { return 0; }

  virtual std::optional<Packing> packing() const { return std::nullopt; }

  /// Writes the derived form: from the panels if the kernel wants those too, and else from the constant as it lies.
  virtual void derive(const float* /*constant*/, float* /*derived*/) const {}
};

using KernelPtr = std::shared_ptr<const Kernel>;

}  // namespace stillrun::kernels
