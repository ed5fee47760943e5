# The core is compiled once per instruction set, each time into a module of its own. So no function built for
# one set can be linked into another, and whimbrel/ops/cpu/native.py imports only what the CPU runs.
cmake_minimum_required(VERSION 3.18)
project(whimbrel LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.cpp)

function(add_core name)
  set(target _${name})
  nanobind_add_module(${target} NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
  # Renaming the namespace keeps the modules' types apart when one process imports several.
  target_compile_definitions(${target} PRIVATE WHIMBREL_MODULE=${target} whimbrel=whimbrel_${name})
  target_include_directories(${target} PRIVATE csrc)
  target_compile_options(${target} PRIVATE ${ARGN})
  if(NOT MSVC)
    # A product and a sum fuse only where the source says so: the same bits in every loop that has them.
    target_compile_options(${target} PRIVATE -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
    set_source_files_properties(csrc/bindings/module.cpp PROPERTIES COMPILE_OPTIONS -O1)
  endif()
  target_link_libraries(${target} PRIVATE Threads::Threads)
  install(TARGETS ${target} LIBRARY DESTINATION whimbrel/ops/cpu)
endfunction()

add_core(portable)
if(NOT MSVC AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -DWHIMBREL_AVX512)
  add_core(avx2 ${avx2} -DWHIMBREL_AVX2)
  add_core(avx512 ${avx512})
  add_core(avx512_bf16 ${avx512} -mavx512bf16)
elseif(NOT MSVC AND CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_core(neon -march=armv8.2-a+dotprod -DWHIMBREL_NEON)
endif()
