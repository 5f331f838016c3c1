add_library(hearth_bridge MODULE parity/bridge.cpp parity/gather_floor.cpp)
# Only the floor's own loop needs optimising, and the layers' headers are slow to optimise.
set_source_files_properties(parity/bridge.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(hearth_bridge PRIVATE hearth::ops hearth::openmp)

if(HEARTH_OPS_ONLY)
  return()
endif()

add_library(hearth_models_bridge MODULE models/bridge.cpp)
target_include_directories(hearth_models_bridge PRIVATE ../src)
target_compile_options(hearth_models_bridge PRIVATE -O0)
target_link_libraries(hearth_models_bridge PRIVATE hearth::models)

find_package(fmt 9 REQUIRED)
find_package(GTest REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
add_subdirectory(emulator)

# LibTorch's headers are most of the build time, so all tests share a precompiled header.
function(hearth_add_test_objects target)
  add_library(${target} OBJECT ${ARGN})
  target_include_directories(${target} PRIVATE . ../kernels ../src)
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PUBLIC hearth::hearth hearth::data hearth::models GTest::gmock GTest::gtest_main)
  if(target STREQUAL "hearth_op_tests")
    target_precompile_headers(${target} PRIVATE <gmock/gmock.h> <gtest/gtest.h> <torch/autograd.h>
                              <torch/nn/cloneable.h> <torch/optim/optimizer.h> <torch/types.h>)
  else()
    target_precompile_headers(${target} REUSE_FROM hearth_op_tests)
  endif()
endfunction()

hearth_add_test_objects(hearth_op_tests
  support/paths.cpp
  emulator/emulator_test.cpp
  ops/attention_extremes_test.cpp
  ops/attention_packing_test.cpp
  ops/attention_range_test.cpp
  ops/attention_test.cpp
  ops/cross_entropy_test.cpp
  ops/ffn_test.cpp
  ops/gat_test.cpp
  ops/graph_ops_test.cpp
  ops/linear_test.cpp
  ops/rotary_test.cpp)
hearth_add_test_objects(hearth_other_tests
  bench/bench_test.cpp
  bench/stability_test.cpp
  cli/workloads_test.cpp
  ../src/cli/workloads/market.cpp
  data/bar_table_test.cpp
  data/dbn_test.cpp
  data/graph_files_test.cpp
  data/npy_test.cpp
  device/probe_test.cpp
  device/settings_test.cpp
  distributed/data_parallel_test.cpp
  distributed/launch_test.cpp
  distributed/rank_state_test.cpp
  distributed/ranks_test.cpp
  emulator/traffic_test.cpp
  fuzz/cases_test.cpp
  models/causal_lm_test.cpp
  models/tokenizer_test.cpp
  nn/gat_conv_test.cpp
  nn/kv_cache_test.cpp
  nn/lora_test.cpp
  nn/mini_batch_test.cpp
  nn/rms_norm_test.cpp
  nn/sparse_attention_test.cpp
  nn/transformer_test.cpp
  ops/attention_mask_test.cpp
  ops/attention_plan_test.cpp
  ops/attention_route_test.cpp
  ops/checkpoint_test.cpp
  ops/first_use_test.cpp
  ops/graph_test.cpp
  ops/large_offsets_test.cpp
  ops/paths_test.cpp
  ops/skeleton_test.cpp
  runtime/graph_recorder_test.cpp
  runtime/hardware_manager_test.cpp
  runtime/memory_reuse_test.cpp
  runtime/one_rank_test.cpp
  train/adam_state_test.cpp
  train/batch_size_test.cpp
  train/compile_test.cpp
  train/eval_guard_test.cpp
  train/fake_graph.cpp
  train/fused_adam_test.cpp
  train/loading_test.cpp
  train/metric_files_test.cpp
  train/metrics_test.cpp
  train/no_trace_test.cpp
  train/optimizers_test.cpp
  train/random_programs_test.cpp
  train/optimizer_state_test.cpp
  train/resume_test.cpp
  train/safetensors_test.cpp
  train/stopping_test.cpp
  train/train_step_test.cpp
  train/training_state_test.cpp)
target_include_directories(hearth_other_tests SYSTEM PRIVATE "${ZSTD_INCLUDE_DIR}")
target_link_libraries(hearth_other_tests PRIVATE nlohmann_json::nlohmann_json)
foreach(header ATen/hip/HIPGraph ATen/hip/impl/HIPStreamMasqueradingAsCUDA c10/hip/HIPCachingAllocator)
  file(CONFIGURE OUTPUT fake_hip/${header}.h CONTENT "#include \"runtime/fake_hip.hpp\"\n")
endforeach()
set_property(SOURCE runtime/graph_recorder_test.cpp PROPERTY INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}/fake_hip")

hearth_add_test_objects(hearth_fuzzer_entry fuzz/fuzzer.cpp) # ./dev fuzz takes its flags.
set_target_properties(hearth_fuzzer_entry PROPERTIES EXCLUDE_FROM_ALL ON)

add_executable(hearth_tests)
target_link_libraries(hearth_tests PRIVATE hearth_op_tests hearth_other_tests hearth_emulator "${ZSTD_LIBRARY}" ${CMAKE_DL_LIBS})

# The ops' tests again, on an emulator that is built with ASan and UBSan.
add_executable(hearth_sanitized_tests)
target_link_libraries(hearth_sanitized_tests PRIVATE hearth_op_tests hearth_emulator_sanitized)
foreach(filter Emulator.* */emulated_sm80 */emulated_cdna_reversed)
  string(REGEX MATCH "[A-Za-z0-9_]+" name "${filter}")
  add_test(NAME sanitized.${name} COMMAND hearth_sanitized_tests --gtest_filter=${filter}
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  # GoogleTest succeeds when a filter matches nothing, or when all that it matches is skipped.
  set_tests_properties(sanitized.${name} PROPERTIES FAIL_REGULAR_EXPRESSION "PASSED  \\] 0 tests" COST 200
    ENVIRONMENT ASAN_OPTIONS=detect_leaks=0:detect_stack_use_after_return=0)
endforeach()

# Programs for the Python tests and the benchmarks to drive.
add_executable(hearth_weights_tool parity/weights_tool.cpp)
add_executable(hearth_training_bench ../benchmarks/training.cpp)
add_executable(hearth_checkpoint_bench ../benchmarks/checkpoint.cpp)
add_executable(hearth_ddp_bench ../benchmarks/ddp_rank.cpp)
foreach(program hearth_weights_tool hearth_training_bench hearth_checkpoint_bench hearth_ddp_bench)
  target_compile_options(${program} PRIVATE -O1)
  target_link_libraries(${program} PRIVATE hearth::hearth fmt::fmt-header-only)
endforeach()
add_executable(hearth_tokenizer_tool models/tokenizer_tool.cpp)
target_compile_options(hearth_tokenizer_tool PRIVATE -O0)
target_link_libraries(hearth_tokenizer_tool PRIVATE hearth::models nlohmann_json::nlohmann_json)

# The trainers again, from the same objects, with their ops on an emulated card.
if(TARGET train_gat AND LINUX) # Apple's linker has no --wrap.
  add_library(hearth_on_emulated_card OBJECT programs/on_emulated_card.cpp)
  target_include_directories(hearth_on_emulated_card PRIVATE . ../kernels ../src)
  target_link_libraries(hearth_on_emulated_card PUBLIC hearth_program hearth_emulator)
  foreach(trainer train_gat train_lm)
    add_executable(${trainer}_emulated $<TARGET_OBJECTS:${trainer}>)
    target_link_libraries(${trainer}_emulated PRIVATE hearth_on_emulated_card)
    target_link_options(${trainer}_emulated PRIVATE LINKER:--wrap=main)
  endforeach()
endif()

# The released manual's snippets. As system headers, they need not pass today's warnings.
add_executable(hearth_released_snippets released/snippets.cpp)
target_include_directories(hearth_released_snippets SYSTEM PRIVATE released/manual)
target_compile_options(hearth_released_snippets PRIVATE -O0)
target_link_libraries(hearth_released_snippets PRIVATE hearth::hearth hearth::data)

# Stand-ins for NVML, ROCm SMI and AMD SMI. Once a test has loaded one, its soname finds it.
if(LINUX)
  foreach(name nvidia-ml.so.1 rocm_smi64.so amd_smi.so)
    add_library(hearth_fake_${name} MODULE device/fake_smi.cpp)
    set_target_properties(hearth_fake_${name} PROPERTIES CXX_VISIBILITY_PRESET default SUFFIX "")
    target_link_options(hearth_fake_${name} PRIVATE "LINKER:-soname,lib${name}")
    add_dependencies(hearth_tests hearth_fake_${name})
  endforeach()
endif()

# The ops' suites have a test for each route, and starting LibTorch takes longer than most of those.
# So each of these suites shares a process.
set(op_suites Attention AttentionExtremes AttentionRange CrossEntropy Ffn Gat GatedActivation GraphOps Rotary)
foreach(suite IN LISTS op_suites)
  add_test(NAME ${suite}.OnEveryRoute COMMAND hearth_tests --gtest_filter=${suite}.*
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(${suite}.OnEveryRoute PROPERTIES FAIL_REGULAR_EXPRESSION "PASSED  \\] 0 tests" COST 50)
endforeach()

# Each other test gets a process of its own, since the manager's settings are process-wide.
list(JOIN op_suites ".*:" grouped)
include(GoogleTest)
gtest_discover_tests(hearth_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                     TEST_FILTER "-${grouped}.*" WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")

find_package(Python3 REQUIRED COMPONENTS Interpreter)
foreach(folder consumer distributed kernels models package parity platforms programs released)
  add_test(NAME python.${folder} COMMAND Python3::Interpreter -m pytest tests/${folder}
           WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}")
  set_tests_properties(python.${folder} PROPERTIES
    ENVIRONMENT "HEARTH_BUILD_DIR=${PROJECT_BINARY_DIR}" COST 100)
endforeach()

# Every snippet of the manual compiles.
file(GLOB pages CONFIGURE_DEPENDS ../README.md ../docs/*.md)
add_custom_command(OUTPUT snippets.cpp DEPENDS ../tools/doc_snippets.py ${pages} VERBATIM
                   COMMAND Python3::Interpreter "${PROJECT_SOURCE_DIR}/tools/doc_snippets.py" snippets.cpp)
hearth_add_test_objects(hearth_doc_snippets "${CMAKE_CURRENT_BINARY_DIR}/snippets.cpp")

# Every public header compiles alone. This is slow, so ./dev release-check builds it.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/include" ../include/*.hpp)
add_library(hearth_header_check OBJECT EXCLUDE_FROM_ALL)
target_compile_options(hearth_header_check PRIVATE -O0)
target_link_libraries(hearth_header_check PRIVATE hearth::hearth)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT headers/${header}.cpp CONTENT "#include <${header}>\n")
  target_sources(hearth_header_check PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/headers/${header}.cpp")
endforeach()
