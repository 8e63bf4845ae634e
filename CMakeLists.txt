cmake_minimum_required(VERSION 3.25)
project(stillrun VERSION 0.1.0 LANGUAGES CXX)

option(STILLRUN_PYTHON "Build the Python module" ON)
option(STILLRUN_TESTS "Build the C++ tests" OFF)
set(STILLRUN_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")
set(STILLRUN_TORCH_DIR "" CACHE PATH "The folder with LibTorch's include/ and lib/; by default that of Python's torch")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
if(STILLRUN_SANITIZE)
  add_compile_options(-fsanitize=${STILLRUN_SANITIZE} -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=${STILLRUN_SANITIZE})
endif()

if(STILLRUN_PYTHON OR NOT STILLRUN_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter OPTIONAL_COMPONENTS Development.Module)
endif()
if(NOT STILLRUN_TORCH_DIR)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE STILLRUN_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

# find_package(Torch) would demand a CUDA toolkit for a CUDA wheel. Without OpenMP, at::parallel_for is serial.
find_package(OpenMP REQUIRED)
add_library(libtorch INTERFACE)
target_include_directories(libtorch INTERFACE ${PROJECT_SOURCE_DIR})
target_include_directories(libtorch SYSTEM INTERFACE
  ${STILLRUN_TORCH_DIR}/include ${STILLRUN_TORCH_DIR}/include/torch/csrc/api/include)
target_link_directories(libtorch INTERFACE ${STILLRUN_TORCH_DIR}/lib)
target_link_libraries(libtorch INTERFACE torch_cpu c10 OpenMP::OpenMP_CXX)

if(STILLRUN_TESTS)
  find_package(GTest REQUIRED)
  enable_testing()
endif()

add_subdirectory(ops/kernels)
