# The GPU sources, compiled as C++ once for each emulated card.

find_package(Boost REQUIRED CONFIG COMPONENTS context)
set(sources ${HEARTH_GPU_SOURCES} faults.cu)
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
set_source_files_properties(instructions.cpp PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")

# Each of CARDS is name:wave:architecture.
function(hearth_add_emulator target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "CARDS;FLAGS")
  add_library(${target} STATIC device.cpp instructions.cpp machine.cpp recorder.cpp)
  set(objects "")
  set(cards "")
  foreach(card IN LISTS arg_CARDS)
    string(REPLACE ":" ";" fields ${card})
    list(POP_FRONT fields name wave architecture)
    add_library(${target}_${name} OBJECT ${sources})
    target_compile_definitions(${target}_${name} PRIVATE HEARTH_GPU=emulated_${name}
      HEARTH_EMULATED_WAVE=${wave} HEARTH_EMULATED_ARCHITECTURE=${architecture}
      HEARTH_GPU_BACKEND="emulator/backend.hpp")
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_${name}>)
    list(APPEND objects ${target}_${name})
    string(APPEND cards "HEARTH_CARD(emulated_${name})")
  endforeach()
  foreach(each ${target} ${objects})
    target_include_directories(${each} PRIVATE .. ../../kernels ../../src)
    target_compile_options(${each} PRIVATE -O1 -fno-strict-aliasing ${arg_FLAGS})
    target_link_libraries(${each} PRIVATE hearth::ops)
  endforeach()
  target_compile_definitions(${target} PRIVATE "HEARTH_EMULATED_CARDS=${cards}")
  target_link_libraries(${target} PRIVATE Boost::context GTest::gtest)
  target_link_options(${target} INTERFACE ${arg_FLAGS})
endfunction()

hearth_add_emulator(hearth_emulator
  CARDS sm80:32:Ampere sm75:32:Turing cdna:64:Cdna rdna3:32:Rdna3 rdna4:32:Rdna4 plain:32:Plain)
hearth_add_emulator(hearth_emulator_sanitized
  CARDS sm80:32:Ampere cdna:64:Cdna
  FLAGS -fsanitize=address,undefined -fno-sanitize-recover=all -g1)
