cmake_minimum_required(VERSION 4.4)
project(qvl VERSION 0.1.0 LANGUAGES C)

option(QVL_SANITIZE "Build with ASan and UBSan" OFF)
option(QVL_TESTS "Build the tests (needs cmocka)" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(cmake/compiler.cmake)
add_compile_definitions(QVL_VERSION="${PROJECT_VERSION}")
if(QVL_SANITIZE)
  # Reports need only line tables, and only kernels, which ask for -O2, repay the time to optimise more.
  set(options -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${options}>")
  add_link_options(-fsanitize=address,undefined)
  # Kernels go without these checks, which keep their tiles out of registers and triple the time to compile them.
  # ASan still sees every access to memory.
  set(qvl_kernel_checks -fno-sanitize=null,object-size,pointer-overflow -fno-sanitize-address-use-after-scope)
endif()

include(cmake/layers.cmake)
find_package(PkgConfig)
qvl_require(PKG_CONFIG_FOUND pkg-config)
find_package(Threads REQUIRED)
include(cmake/kernels.cmake)
include(cmake/cuda.cmake)

# Bottom to top: a layer may use only those before it.
set(QVL_LAYERS base ops ranks checkpoint text media model prompt engine train api server cli)
foreach(layer ${QVL_LAYERS})
  add_subdirectory(src/${layer})
endforeach()
include(cmake/install.cmake)
add_subdirectory(bench/speed_limits)

if(QVL_TESTS)
  enable_testing()
  pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
  foreach(layer ${QVL_LAYERS})
    if(EXISTS ${PROJECT_SOURCE_DIR}/tests/${layer}/CMakeLists.txt)
      add_subdirectory(tests/${layer})
    endif()
  endforeach()
  if(qvl_cuda STREQUAL "STANDIN" AND QVL_SANITIZE)
    add_subdirectory(tests/standin/mistakes)
  endif()
  add_subdirectory(bench/engine)
  add_subdirectory(bench/update)
endif()
