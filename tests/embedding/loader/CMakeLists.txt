cmake_minimum_required(VERSION 3.25)
project(loader LANGUAGES CXX)

find_package(stillrun REQUIRED)

# LibTorch alone: neither stillrun's headers nor its library.
add_executable(loader loader.cpp)
target_link_libraries(loader PRIVATE stillrun::torch ${CMAKE_DL_LIBS})
