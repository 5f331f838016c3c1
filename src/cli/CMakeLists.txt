add_executable(hearth_cli main.cpp data.cpp info.cpp tokenize.cpp bench/page.cpp bench/results.cpp bench/run.cpp
               workloads/kernels.cpp workloads/market.cpp workloads/models.cpp)
hearth_compile_as_one(hearth_cli)
set_target_properties(hearth_cli PROPERTIES OUTPUT_NAME hearth)
target_include_directories(hearth_cli PRIVATE ..)
target_link_libraries(hearth_cli PRIVATE hearth_program hearth::models)
install(TARGETS hearth_cli)
