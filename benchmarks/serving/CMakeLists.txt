cmake_minimum_required(VERSION 3.25)
project(stillrun_calls LANGUAGES CXX)

find_package(stillrun REQUIRED)
find_package(Threads REQUIRED)

add_executable(calls calls.cpp peers.cpp)
target_link_libraries(calls PRIVATE stillrun::stillrun Threads::Threads)
