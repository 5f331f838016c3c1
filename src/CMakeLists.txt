# An op is a folder in ops/, so a new one needs no line here.
file(GLOB_RECURSE op_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" ops/*.cpp)
hearth_add_library(hearth_ops ops ${HEARTH_KERNEL_OBJECTS} ../kernels/platform/cpu/parallel.cpp ${op_sources})
target_include_directories(hearth_ops PRIVATE ../kernels)
# GCC warns of the checkpoint node's private types in an included file.
set_property(SOURCE ops/checkpoint/node.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)

# Only these files differ between back ends, so one build's compiler cache serves the others.
set_property(SOURCE ops/gpu.cpp device/gpu_runtime.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
if(HEARTH_GPU_RUNTIME)
  target_link_libraries(hearth_ops PRIVATE ${HEARTH_GPU_RUNTIME})
  # The host compiler links, with its own standard library and not the GPU compiler's.
  set_target_properties(hearth_ops PROPERTIES LINKER_LANGUAGE CXX)
  set(CMAKE_${HEARTH_GPU_BACKEND}_IMPLICIT_LINK_DIRECTORIES "")
  set(CMAKE_${HEARTH_GPU_BACKEND}_IMPLICIT_LINK_LIBRARIES "")
  set_property(SOURCE ops/gpu.cpp PROPERTY COMPILE_DEFINITIONS HEARTH_WITH_GPU)
  set_property(SOURCE device/gpu_runtime.cpp PROPERTY COMPILE_DEFINITIONS HEARTH_WITH_${HEARTH_GPU_BACKEND})
endif()
set_property(SOURCE runtime/torch_gpu.cpp PROPERTY COMPILE_DEFINITIONS HEARTH_TORCH_${HEARTH_TORCH_GPU})
if(HEARTH_GPU_BACKEND STREQUAL "HIP")
  set_property(SOURCE device/gpu_runtime.cpp runtime/torch_gpu.cpp
               PROPERTY COMPILE_OPTIONS -D__HIP_PLATFORM_AMD__ "-idirafter${HEARTH_HIP_INCLUDE_DIR}")
endif()

target_link_libraries(hearth_ops PRIVATE hearth::openmp)

if(HEARTH_OPS_ONLY)
  return()
endif()

find_package(fmt 9 REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
# hwloc has no CMake config, and its pkg-config file fails in conda environments.
find_path(HWLOC_INCLUDE_DIR hwloc.h REQUIRED)
find_library(HWLOC_LIBRARY hwloc REQUIRED)
find_package(ZLIB REQUIRED)

# PyTorch's wheel puts its own fmt headers first on the include path, in another version than the
# system's. So spdlog is compiled without that path, and all other files use fmt header-only.
add_library(hearth_log OBJECT device/log.cpp)
target_include_directories(hearth_log PRIVATE . ../include)
target_link_libraries(hearth_log PRIVATE spdlog::spdlog)

hearth_add_library(hearth hearth
  $<TARGET_OBJECTS:hearth_log>
  bench/memory_profiler.cpp
  bench/performance_tracker.cpp
  bench/statistical_sampler.cpp
  bench/stability.cpp
  device/affinity.cpp
  device/cgroup.cpp
  device/gpu_runtime.cpp
  device/hardware.cpp
  device/installed_gpus.cpp
  device/report.cpp
  device/request.cpp
  device/settings.cpp
  device/text.cpp
  device/topology.cpp
  device/utilization.cpp
  distributed/addresses.cpp
  distributed/backends.cpp
  distributed/connection.cpp
  distributed/ddp.cpp
  distributed/launch.cpp
  distributed/process_group.cpp
  distributed/rendezvous.cpp
  io/append_file.cpp
  io/atomic_file.cpp
  io/crc32.cpp
  io/tensorboard_events.cpp
  runtime/accelerator_memory.cpp
  runtime/buffer_snapshot.cpp
  runtime/cpu_memory.cpp
  runtime/grad_scaler.cpp
  runtime/gradients.cpp
  runtime/hardware_manager.cpp
  runtime/placement.cpp
  runtime/replicas.cpp
  runtime/streak.cpp
  runtime/torch_gpu.cpp
  runtime/trained.cpp
  runtime/window.cpp
  train/batch_size.cpp
  train/checkpoint_file.cpp
  train/closure.cpp
  train/compiled_model.cpp
  train/compiled_step.cpp
  train/eval_guard.cpp
  train/folder_lock.cpp
  train/fused_adam.cpp
  train/inert_pickle.cpp
  train/lr_scheduler_parts.cpp
  train/matching.cpp
  train/metric_files.cpp
  train/metric_lines.cpp
  train/metric_means.cpp
  train/metrics.cpp
  train/optimizer_archive.cpp
  train/optimizer_fields.cpp
  train/optimizer_part.cpp
  train/rank_state.cpp
  train/recommendations.cpp
  train/safetensors.cpp
  train/shard_index.cpp
  train/sharded_sampler.cpp
  train/schedule.cpp
  train/scheduler.cpp
  train/sparse_storage.cpp
  train/state_parts.cpp
  train/step_hooks.cpp
  train/stop_handler.cpp
  train/stored_tensor.cpp
  train/torch_save_file.cpp
  train/train_step.cpp
  train/training_state.cpp
  train/weight_settings.cpp
  train/weights.cpp)
# These files only steer LibTorch, so optimising them further would only slow the build.
target_compile_options(hearth PRIVATE $<$<CONFIG:Release>:-O1>)
target_include_directories(hearth SYSTEM PRIVATE "${HWLOC_INCLUDE_DIR}")
target_link_libraries(hearth
  PUBLIC hearth_ops
  PRIVATE fmt::fmt-header-only $<LINK_ONLY:spdlog::spdlog> nlohmann_json::nlohmann_json "${HWLOC_LIBRARY}" ZLIB::ZLIB
          ${CMAKE_DL_LIBS} ${HEARTH_GPU_RUNTIME} hearth::openmp)

include(HearthDistributed)
hearth_use_c10d_backends(hearth distributed/backends.cpp)

find_path(ZSTD_INCLUDE_DIR zstd.h REQUIRED)
find_library(ZSTD_LIBRARY zstd REQUIRED)
# libc++ reads floating-point numbers with std::from_chars only from version 20 and macOS 26.
find_path(FAST_FLOAT_INCLUDE_DIR fast_float/fast_float.h REQUIRED)
find_package(ICU REQUIRED COMPONENTS uc i18n)
file(GLOB data_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" data/*.cpp)
hearth_add_library(hearth_data data ${data_sources})
target_include_directories(hearth_data SYSTEM PRIVATE "${ZSTD_INCLUDE_DIR}" "${FAST_FLOAT_INCLUDE_DIR}")
target_link_libraries(hearth_data PRIVATE fmt::fmt-header-only "${ZSTD_LIBRARY}" ZLIB::ZLIB ICU::uc ICU::i18n)

file(GLOB_RECURSE model_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" models/*.cpp)
hearth_add_library(hearth_models models ${model_sources})
target_compile_options(hearth_models PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(hearth_models
  PUBLIC hearth
  PRIVATE hearth_data fmt::fmt-header-only nlohmann_json::nlohmann_json ICU::uc ICU::i18n)
