file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)

add_executable(kernel_tests ${tests} harness.cpp)
target_link_libraries(kernel_tests PRIVATE stillrun_kernels GTest::gtest_main)
target_compile_options(kernel_tests PRIVATE -O0)
target_precompile_headers(kernel_tests PRIVATE <ATen/ATen.h> <gtest/gtest.h>)
add_test(NAME kernel_tests COMMAND kernel_tests)
