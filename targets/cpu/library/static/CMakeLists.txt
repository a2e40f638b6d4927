# One model as the static library `aotpack`, for Android, iOS, macOS or Linux, on x86-64 or arm64.
#
#   add_subdirectory(DIR aotpack)
#   target_link_libraries(app PRIVATE aotpack)
cmake_minimum_required(VERSION 3.18)
project(aotpack LANGUAGES C)

if(NOT CMAKE_C_COMPILER_ID MATCHES "Clang" OR CMAKE_C_COMPILER_VERSION VERSION_LESS 14)
  message(FATAL_ERROR "aotpack's kernels need clang 14 or later. Set CMAKE_C_COMPILER.")
endif()
if(WIN32)
  message(FATAL_ERROR "For Windows, build the package with --platform windows-x86_64.")
endif()
if(CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "Build aotpack for one architecture at a time, and join them with lipo.")
endif()

include(CheckSymbolExists)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
check_symbol_exists(__x86_64__ stddef.h AOTPACK_IS_X86_64)
check_symbol_exists(__aarch64__ stddef.h AOTPACK_IS_AARCH64)
if(NOT AOTPACK_IS_X86_64 AND NOT AOTPACK_IS_AARCH64)
  message(FATAL_ERROR "aotpack runs only on x86-64 and arm64. On Android, set abiFilters.")
endif()

# These follow the app's flags. A debug build stays fast, and no flag reorders the arithmetic.
# `names` is the header that gives each of the target's own symbols a prefix.
function(aotpack_configure target names)
  target_compile_options(${target} PRIVATE -std=gnu2x -fno-fast-math -fno-math-errno
                         -ffp-contract=off -fvisibility=hidden -w --include=${names} ${ARGN})
  target_compile_definitions(${target} PRIVATE _GNU_SOURCE AOT_NO_EXPORTS)
  target_include_directories(${target} PRIVATE generated native)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()

function(aotpack_add_variant name)
  add_library(aotpack_${name} OBJECT ${AOTPACK_VARIANT_SOURCES})
  aotpack_configure(aotpack_${name} variant_${name}.h -O3 ${ARGN})
  target_sources(aotpack PRIVATE $<TARGET_OBJECTS:aotpack_${name}>)
endfunction()

add_library(aotpack STATIC)
aotpack_configure(aotpack library_names.h -O2)
target_include_directories(aotpack BEFORE PRIVATE library)
target_include_directories(aotpack PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(aotpack INTERFACE m -pthread)
include(generated/targets.cmake)
