cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

add_executable(app main.cpp)
find_package(hearth REQUIRED)
target_link_libraries(app PRIVATE hearth::hearth)
