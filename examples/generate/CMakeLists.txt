cmake_minimum_required(VERSION 3.25)
project(stillrun_generate LANGUAGES CXX)

find_package(stillrun 0.1 REQUIRED)

add_executable(generate main.cpp)
target_link_libraries(generate PRIVATE stillrun::stillrun)
