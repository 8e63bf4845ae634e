cmake_minimum_required(VERSION 3.25)
project(stillrun_server LANGUAGES CXX)

find_package(stillrun 0.1 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(httplib REQUIRED IMPORTED_TARGET cpp-httplib)

add_executable(server main.cpp protocol.cpp tensors.cpp)
target_link_libraries(server PRIVATE stillrun::stillrun nlohmann_json::nlohmann_json PkgConfig::httplib Threads::Threads)
