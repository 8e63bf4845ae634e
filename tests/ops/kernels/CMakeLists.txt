file(GLOB cases CONFIGURE_DEPENDS *_cases.cpp)
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)

# The time goes to ATen and the kernels, so optimising these would only slow the build.
add_library(kernel_cases STATIC ${cases} harness.cpp)
target_link_libraries(kernel_cases PUBLIC stillrun_kernels GTest::gtest)
target_compile_options(kernel_cases PRIVATE -O0)
target_precompile_headers(kernel_cases PRIVATE <ATen/ATen.h> <gtest/gtest.h>)

add_executable(kernel_tests ${tests})
target_link_libraries(kernel_tests PRIVATE kernel_cases GTest::gtest_main)
# A precompiled header serves only the flags that it was built with, and an executable would get -fPIE.
set_target_properties(kernel_tests PROPERTIES POSITION_INDEPENDENT_CODE OFF)
target_compile_options(kernel_tests PRIVATE -O0 -fPIC)
target_precompile_headers(kernel_tests REUSE_FROM kernel_cases)
add_test(NAME kernel_tests COMMAND kernel_tests)
# Idle threads that spin make the many small parallel calls crawl on a busy machine.
set_tests_properties(kernel_tests PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

if(NOT TARGET stillrun_simd_Avx2)
  return()
endif()

# The linker takes these tiles, whose multiplications are emulated, in place of the library's.
add_executable(emulated_tests quantized_test.cpp)
target_link_libraries(emulated_tests PRIVATE kernel_cases GTest::gtest_main)
target_compile_definitions(emulated_tests PRIVATE STILLRUN_EMULATE_DOTS)
target_compile_options(emulated_tests PRIVATE -O0)
add_test(NAME emulated_tests COMMAND emulated_tests)
set_tests_properties(emulated_tests PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

set(emulated attention/simd/bfloat16.cpp quantized/simd/amx.cpp quantized/simd/quantize.cpp quantized/simd/quantized_tile.cpp)
list(TRANSFORM emulated PREPEND ${PROJECT_SOURCE_DIR}/ops/kernels/)
foreach(isa Avx2 Avx512)
  add_library(emulated_${isa} OBJECT ${emulated})
  target_include_directories(emulated_${isa} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(emulated_${isa} PRIVATE
    $<TARGET_PROPERTY:stillrun_simd_${isa},COMPILE_DEFINITIONS> STILLRUN_EMULATE_DOTS)
  target_compile_options(emulated_${isa} PRIVATE $<TARGET_PROPERTY:stillrun_simd_${isa},COMPILE_OPTIONS> -Og)
  target_sources(emulated_tests PRIVATE $<TARGET_OBJECTS:emulated_${isa}>)

  add_test(NAME kernel_symbols_${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
    "-DOBJECTS=$<TARGET_OBJECTS:stillrun_simd_${isa}>" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endforeach()
