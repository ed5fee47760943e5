# The core is compiled once per instruction set, each time into a module of its own. So no function built for
# one set can be linked into another, and whimbrel/ops/cpu/native.py imports only what the CPU runs.
cmake_minimum_required(VERSION 3.19)
project(whimbrel LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# "all", "runnable" for those that this CPU runs, "native" for only the best of them, or names, separated by commas.
# A set that is opt-in is built only by its name.
set(wanted "$ENV{WHIMBREL_INSTRUCTION_SETS}")
string(REPLACE "," ";" wanted "${wanted}")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)
list(FILTER sources EXCLUDE REGEX "cpu_features.cpp$")
include_directories(csrc)

nanobind_add_module(_cpu_features NB_SUPPRESS_WARNINGS csrc/bindings/cpu_features.cpp)
install(TARGETS _cpu_features LIBRARY DESTINATION whimbrel/ops/cpu)

# For a quick install. A step crosses the binding only a few times, and a small file is mostly its headers.
set_property(TARGET nanobind-static PROPERTY SOURCES ${NB_DIR}/src/nb_combined.cpp)
target_compile_options(nanobind-static PRIVATE -O1)
set_source_files_properties(csrc/bindings/module.cpp PROPERTIES COMPILE_OPTIONS -O1)
set_source_files_properties(csrc/matmul/superblocks.cpp PROPERTIES COMPILE_OPTIONS -O2)  # as fast, and built sooner
set(small_sources ${sources})
list(FILTER small_sources EXCLUDE REGEX "(module|matmul/products|matmul/grouped|superblocks|attention).cpp$")
set_source_files_properties(${small_sources} PROPERTIES UNITY_GROUP small)

function(add_core name width dot matrix needs)
  set(target _${name})
  nanobind_add_module(${target} NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  # Renaming the namespace keeps the modules' types apart when one process imports several.
  target_compile_definitions(${target} PRIVATE WHIMBREL_MODULE=${target} whimbrel=whimbrel_${name}
                             WHIMBREL_WIDTH="simd/${width}.h" WHIMBREL_DOT="simd/dot_${dot}.h"
                             WHIMBREL_MATRIX="simd/matrix_${matrix}.h")
  if(width STREQUAL "neon")
    list(JOIN needs "+" extensions)
    set(flags -march=armv8.2-a+${extensions})
  else()
    list(TRANSFORM needs PREPEND -m OUTPUT_VARIABLE flags)
  endif()
  # A product and a sum fuse only where the source says so: the same bits in every loop that has them.
  target_compile_options(${target} PRIVATE ${flags} -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION whimbrel/ops/cpu)
endfunction()

if(wanted MATCHES "^(native|runnable)$")
  set(probe ${CMAKE_BINARY_DIR}/probe.cpp)
  file(WRITE ${probe} "#include \"${CMAKE_SOURCE_DIR}/csrc/bindings/cpu_features.h\"\n#include <cstdio>\n"
                      "int main() { std::fputs(cpu_features().c_str(), stdout); }\n")
  try_run(probe_status probe_built ${CMAKE_BINARY_DIR}/probe ${probe} RUN_OUTPUT_VARIABLE features)
  if(NOT probe_built OR NOT probe_status EQUAL 0)
    message(FATAL_ERROR "This CPU's features could not be read; set WHIMBREL_INSTRUCTION_SETS=all.")
  endif()
  separate_arguments(features)
endif()

set(table_file src/whimbrel/ops/cpu/instruction_sets.json)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${table_file})
file(READ ${table_file} table)
string(JSON num_rows LENGTH "${table}")
math(EXPR last_row "${num_rows} - 1")
string(REPLACE "arm64" "aarch64" this_machine "${CMAKE_SYSTEM_PROCESSOR}")
set(unknown ${wanted})
list(REMOVE_ITEM unknown all native runnable)
foreach(row RANGE ${last_row})  # the best set comes first
  foreach(key name machine width dot matrix is_opt_in needs)
    string(JSON ${key} GET "${table}" ${row} ${key})
  endforeach()
  separate_arguments(needs)
  if(NOT machine MATCHES "^(any|${this_machine})$")
    continue()
  endif()
  list(REMOVE_ITEM unknown ${name})
  if(is_opt_in AND NOT name IN_LIST wanted)
    continue()
  endif()
  if(wanted MATCHES "^(native|runnable)$")
    set(missing ${needs})
    list(REMOVE_ITEM missing ${features} "")
    if(NOT missing)
      add_core(${name} ${width} ${dot} ${matrix} "${needs}")
      if(wanted STREQUAL "native")
        break()
      endif()
    endif()
  elseif(NOT wanted OR "all" IN_LIST wanted OR name IN_LIST wanted)
    add_core(${name} ${width} ${dot} ${matrix} "${needs}")
  endif()
endforeach()
if(unknown)
  message(FATAL_ERROR "WHIMBREL_INSTRUCTION_SETS names ${unknown}, which ${table_file} does not list for this machine.")
endif()
