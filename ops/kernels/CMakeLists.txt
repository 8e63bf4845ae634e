option(STILLRUN_EMULATE_AVX512 "Build the 16-lane kernels from AVX2 instructions, to test them without AVX-512" OFF)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
set(simd_sources ${sources})
list(FILTER sources EXCLUDE REGEX "/simd/[^/]+$")
list(FILTER simd_sources INCLUDE REGEX "/simd/[^/]+$")

add_library(stillrun_kernels STATIC ${sources})
target_link_libraries(stillrun_kernels PUBLIC libtorch)

# Compiles the simd/ of each family for one value of `Isa`. The remaining arguments are compiler flags.
function(add_instruction_set isa lanes)
  set(target stillrun_simd_${isa})
  add_library(${target} OBJECT ${simd_sources})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${target} PRIVATE STILLRUN_ISA=${isa} STILLRUN_LANES=${lanes})
  target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno ${ARGN})
  target_sources(stillrun_kernels PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# On x86 GCC leaves the long chain of each vector in one piece. Interleaving them saves a tenth of exp, tanh and GELU.
set_source_files_properties(pointwise/simd/elementwise.cpp PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure>")

add_instruction_set(Baseline 4)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL aarch64)
  # The tiles fill all 32 registers. GCC would spill some to start loads earlier, which the processor does by itself.
  set_source_files_properties(product/simd/tile.cpp quantized/simd/quantized_tile.cpp PROPERTIES
    COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns;-fno-tree-ter>")
  # Weights are then rounded as on x86, whose baseline has no FMA.
  target_compile_options(stillrun_kernels PRIVATE -ffp-contract=off)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Generic tuning would split each unaligned 256-bit load in two.
  add_instruction_set(Avx2 8 -mavx2 -mfma -mtune=haswell)
  if(STILLRUN_EMULATE_AVX512)
    add_instruction_set(Avx512 16 -mavx2 -mfma -Wno-psabi)
    target_compile_definitions(stillrun_kernels INTERFACE STILLRUN_EMULATE_AVX512)
  else()
    add_instruction_set(Avx512 16 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mtune=skylake-avx512)
  endif()
endif()

if(STILLRUN_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/ops/kernels tests)
  add_subdirectory(${PROJECT_SOURCE_DIR}/benchmarks/kernels benchmarks EXCLUDE_FROM_ALL)
endif()
