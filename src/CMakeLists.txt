hearth_add_library(hearth_ops ops
  ${HEARTH_KERNEL_OBJECTS}
  ../kernels/platform/cpu/parallel.cpp
  ops/dispatch.cpp
  ops/library.cpp
  ops/support.cpp
  ops/gat/autograd.cpp
  ops/gat/composite.cpp
  ops/gat/graph.cpp
  ops/gat/launch.cpp
  ops/gat/op.cpp
  ops/gat/plan.cpp
  ops/gat/projection.cpp)
target_include_directories(hearth_ops PRIVATE ../kernels)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(hearth_ops PRIVATE OpenMP::OpenMP_CXX)
else()
  message(WARNING "OpenMP was not found, so Hearth's CPU kernels may run on one thread.")
endif()

if(HEARTH_OPS_ONLY)
  return()
endif()

find_package(spdlog REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
# hwloc has no CMake config, and its pkg-config file fails in conda environments.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)

add_library(hearth_log OBJECT device/log.cpp)
target_include_directories(hearth_log PRIVATE . ../include)
target_link_libraries(hearth_log PRIVATE spdlog::spdlog)

hearth_add_library(hearth hearth
  $<TARGET_OBJECTS:hearth_log>
  device/cgroup.cpp
  device/gpu_runtime.cpp
  device/hardware.cpp
  device/report.cpp
  device/request.cpp
  device/settings.cpp
  device/topology.cpp
  device/utilization.cpp
  runtime/accelerator_memory.cpp
  runtime/cpu_memory.cpp
  runtime/gpu_fraction.cpp
  runtime/grad_scaler.cpp
  runtime/gradients.cpp
  runtime/hardware_manager.cpp
  runtime/placement.cpp
  train/train_step.cpp)
target_include_directories(hearth SYSTEM PRIVATE "${HWLOC_INCLUDE_DIR}")
target_compile_definitions(hearth PRIVATE HEARTH_TORCH_${HEARTH_TORCH_GPU})
target_link_libraries(hearth
  PUBLIC hearth_ops
  PRIVATE spdlog::spdlog nlohmann_json::nlohmann_json "${HWLOC_LIBRARY}" ${CMAKE_DL_LIBS}
          $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)

hearth_add_library(hearth_data data
  data/graph_files.cpp
  data/matrix_market.cpp
  data/numbers.cpp
  data/table.cpp
  data/text_file.cpp)
