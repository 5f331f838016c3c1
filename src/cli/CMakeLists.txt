find_package(CLI11 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

add_library(hearth_program INTERFACE)
target_include_directories(hearth_program INTERFACE ..)
# The time goes into the libraries, so optimising the programs further would only slow the build.
target_compile_options(hearth_program INTERFACE $<$<CONFIG:Release>:-O1>)
target_link_libraries(hearth_program INTERFACE hearth::hearth hearth::data CLI11::CLI11 nlohmann_json::nlohmann_json)

add_executable(hearth_cli main.cpp data.cpp info.cpp bench/page.cpp bench/results.cpp bench/run.cpp
               workloads/kernels.cpp workloads/market.cpp workloads/models.cpp)
hearth_compile_by_folder(hearth_cli)
set_target_properties(hearth_cli PROPERTIES OUTPUT_NAME hearth)
target_compile_definitions(hearth_cli PRIVATE HEARTH_VERSION="${PROJECT_VERSION}")
target_link_libraries(hearth_cli PRIVATE hearth_program)
install(TARGETS hearth_cli)
