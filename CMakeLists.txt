cmake_minimum_required(VERSION 3.18)
project(attnpin LANGUAGES CXX)

option(ATTNPIN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(ATTNPIN_DIGEST "Build the stand-alone program of tests/kernels/cross instead of the module" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(MSVC)
  message(FATAL_ERROR "attnpin's core uses GCC vector extensions. Build it with GCC or Clang.")
endif()

# The same bits everywhere need each rounding to be the one that the source spells out.
add_compile_options(-fno-fast-math -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
# The loops are vectorised by hand. GCC 12's own vectoriser only adds build time, and in
# RowBlock's constructor it emits aligned loads from unaligned addresses.
add_compile_options(-O2 -fno-tree-vectorize)
if(ATTNPIN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(core STATIC csrc/runtime.cpp csrc/isa.cpp csrc/shapes.cpp csrc/attention/plan.cpp
            csrc/recurrent/documents.cpp)
target_include_directories(core PUBLIC csrc)
find_package(Threads REQUIRED)
target_link_libraries(core PUBLIC Threads::Threads)

# torch has loaded its OpenMP runtime by the time that we load, so both use one pool of threads.
find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  target_link_libraries(core PUBLIC OpenMP::OpenMP_CXX)
else()
  message(WARNING "The compiler has no OpenMP, so attnpin's CPU kernels will use one thread.")
endif()

function(add_kernels isa)
  string(TOUPPER ${isa} macro)
  add_library(kernels_${isa} OBJECT csrc/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE ATTNPIN_ISA=${isa} ATTNPIN_${macro})
  target_compile_options(kernels_${isa} PRIVATE ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon)
endif()

if(ATTNPIN_DIGEST)
  add_executable(digest tests/kernels/cross/digest.cpp)
  target_link_libraries(digest PRIVATE core)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_core csrc/module.cpp)
  target_link_libraries(_core PRIVATE core)
  install(TARGETS _core LIBRARY DESTINATION attnpin/kernels/cpu)
endif()
