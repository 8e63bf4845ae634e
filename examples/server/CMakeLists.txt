cmake_minimum_required(VERSION 3.25)
project(stillrun_server LANGUAGES CXX)

find_package(stillrun 0.1 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)

# cpp-httplib's own install has a CMake package. Debian's has only a file for pkg-config.
find_package(httplib QUIET)
if(NOT httplib_FOUND)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(httplib REQUIRED IMPORTED_TARGET GLOBAL cpp-httplib)
  add_library(httplib::httplib ALIAS PkgConfig::httplib)
elseif(NOT HTTPLIB_IS_COMPILED AND NOT HTTPLIB_IS_USING_ZLIB)
  # As conda-forge has it. Clients may compress their requests.
  find_package(ZLIB REQUIRED)
  target_compile_definitions(httplib::httplib INTERFACE CPPHTTPLIB_ZLIB_SUPPORT)
  target_link_libraries(httplib::httplib INTERFACE ZLIB::ZLIB)
endif()

add_executable(server inputs.cpp main.cpp metadata.cpp protocol.cpp tensors.cpp)
target_compile_definitions(server PRIVATE STILLRUN_VERSION="${stillrun_VERSION}")
target_link_libraries(server PRIVATE stillrun::stillrun nlohmann_json::nlohmann_json httplib::httplib Threads::Threads)
