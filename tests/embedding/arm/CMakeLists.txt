cmake_minimum_required(VERSION 3.25)
project(run_files LANGUAGES CXX)

find_package(stillrun REQUIRED)

add_executable(run_files run_files.cpp)
target_link_libraries(run_files PRIVATE stillrun::stillrun)
