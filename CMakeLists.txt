cmake_minimum_required(VERSION 3.25)
project(stillrun VERSION 0.1.0 LANGUAGES CXX)

option(STILLRUN_PYTHON "Build the Python module" ON)
option(STILLRUN_TORCHSCRIPT "Build the adapter for TorchScript: scripts, format 1 and torch.ops" ON)
option(STILLRUN_TESTS "Build the C++ tests" OFF)
set(STILLRUN_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")
set(STILLRUN_TORCH_DIR "" CACHE PATH "The folder with LibTorch's include/ and lib/; by default that of Python's torch")

if(NOT STILLRUN_TORCHSCRIPT AND (STILLRUN_PYTHON OR STILLRUN_TESTS))
  message(FATAL_ERROR "The Python module and the tests need TorchScript. Add -DSTILLRUN_PYTHON=OFF -DSTILLRUN_TESTS=OFF")
endif()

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
  # Without -P, Python would find the link below whenever Ninja configures again, from the build folder.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -P -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE STILLRUN_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()

# Through this link the compile commands are the same wherever torch lies, so ccache also serves pip's isolated builds.
set(torch ${PROJECT_BINARY_DIR}/torch)
file(CREATE_LINK ${STILLRUN_TORCH_DIR} ${torch} SYMBOLIC)

# find_package(Torch) would demand a CUDA toolkit for a CUDA wheel. Without OpenMP, at::parallel_for is serial.
add_library(libtorch INTERFACE)
target_include_directories(libtorch INTERFACE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/runtime/include)
target_include_directories(libtorch SYSTEM INTERFACE
  ${torch}/include ${torch}/include/torch/csrc/api/include)
target_link_directories(libtorch INTERFACE ${STILLRUN_TORCH_DIR}/lib)
# The C++ library goes first, as libtorch_cpu exports some of its functions, and not the same ones in every variant.
target_link_libraries(libtorch INTERFACE stdc++ torch_cpu c10)
target_compile_options(libtorch INTERFACE -fopenmp)
target_link_options(libtorch INTERFACE -fopenmp)

if(STILLRUN_TESTS)
  include(cmake/googletest.cmake)
  enable_testing()
endif()

add_subdirectory(ops/kernels)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ops/*.cpp runtime/*.cpp)
list(FILTER sources EXCLUDE REGEX "/ops/kernels/|/runtime/torchscript/")
if(STILLRUN_TORCHSCRIPT)
  file(GLOB adapter CONFIGURE_DEPENDS runtime/torchscript/*.cpp torch_ext/library.cpp)
  list(FILTER adapter EXCLUDE REGEX "/absent.cpp$")
else()
  set(adapter runtime/torchscript/absent.cpp)
endif()

# The tests link these objects themselves, since the library exports few of their symbols.
add_library(stillrun_objects OBJECT ${sources} ${adapter})
target_link_libraries(stillrun_objects PUBLIC libtorch stillrun_kernels)
target_precompile_headers(stillrun_objects PRIVATE
  <ATen/core/Tensor.h> <ATen/core/function_schema.h> <ATen/core/interned_strings.h> <ATen/core/ivalue.h>
  <ATen/core/jit_type.h> <algorithm> <map> <mutex> <variant>)

# UBSan's check of virtual calls would need the type information of c10::DynamicType, which LibTorch does not export.
if(STILLRUN_SANITIZE MATCHES "undefined")
  target_compile_options(stillrun_objects PRIVATE -fno-sanitize=vptr)
endif()

set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
add_library(stillrun SHARED)
add_library(stillrun::stillrun ALIAS stillrun)
target_link_libraries(stillrun PUBLIC libtorch PRIVATE stillrun_objects)
target_link_options(stillrun PRIVATE LINKER:-Bsymbolic-functions LINKER:--version-script=${exports})
set_target_properties(stillrun PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports})

include(cmake/package.cmake)

if(STILLRUN_PYTHON)
  file(GLOB bindings CONFIGURE_DEPENDS torch_ext/*.cpp)
  list(FILTER bindings EXCLUDE REGEX "/library.cpp$")
  Python_add_library(stillrun_python MODULE WITH_SOABI ${bindings})
  target_link_libraries(stillrun_python PRIVATE stillrun torch_python)
  set_target_properties(stillrun_python PROPERTIES OUTPUT_NAME _C CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN")

  # Another torch could crash the module, so Python looks for it under the release of its own.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -P -c "import runpy; print(runpy.run_path('version.py')['__version__'].split('+')[0])"
    WORKING_DIRECTORY ${STILLRUN_TORCH_DIR}
    OUTPUT_VARIABLE release OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  install(TARGETS stillrun stillrun_python LIBRARY DESTINATION stillrun/_builds/${release}
    COMPONENT python EXCLUDE_FROM_ALL NAMELINK_SKIP)
endif()

if(STILLRUN_TESTS)
  file(GLOB_RECURSE tests CONFIGURE_DEPENDS tests/*.cpp)
  list(FILTER tests EXCLUDE REGEX "/tests/(ops/kernels|embedding)/")
  add_executable(runtime_tests ${tests})
  target_link_libraries(runtime_tests PRIVATE stillrun_objects GTest::gtest_main)
  add_test(NAME runtime_tests COMMAND runtime_tests)

  # Other builds compile these, most against the installed package. This target gives clang-tidy their commands.
  file(GLOB_RECURSE consumers CONFIGURE_DEPENDS benchmarks/serving/*.cpp examples/*.cpp tests/embedding/*.cpp)
  add_library(consumers OBJECT EXCLUDE_FROM_ALL ${consumers})
  target_sources(consumers PRIVATE runtime/torchscript/absent.cpp)
  target_compile_definitions(consumers PRIVATE STILLRUN_VERSION="${PROJECT_VERSION}")
  target_link_libraries(consumers PRIVATE libtorch)
endif()
