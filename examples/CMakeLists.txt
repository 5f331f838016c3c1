# This folder builds as a part of Hearth. A copy of it builds anywhere, against an installed Hearth:
#
#   cmake -S . -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH="/path/to/hearth;/path/to/libtorch"
#   cmake --build build
cmake_minimum_required(VERSION 3.25)
project(hearth_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(hearth REQUIRED)
  add_subdirectory(common)
endif()

foreach(trainer finetune_lm train_gat train_gnn train_lm train_stock_gnn)
  add_executable(${trainer} ${trainer}.cpp)
  target_link_libraries(${trainer} PRIVATE hearth_program)
  install(TARGETS ${trainer})
endforeach()
target_link_libraries(finetune_lm PRIVATE hearth::models)
