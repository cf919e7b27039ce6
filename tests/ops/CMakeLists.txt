set(checks attention.c backward_attention.c backward_products.c backward_rows.c experts.c linear.c memory.c numbers.c
           optimizer.c pick.c product.c quantised.c results.c rows.c shapes.c shards.c steps.c timing.c transfers.c
           verdicts.c)
qvl_probe(check_ops ops)
if(qvl_cuda)
  target_sources(check_ops PRIVATE ${checks} cuda.c cuda_codes.c peers.c timing_cuda.c)
else()
  target_sources(check_ops PRIVATE ${checks} no_cuda.c)
endif()
add_test(NAME check_ops COMMAND check_ops)

# The tiers that an x86-64 machine may lack. Emulation is slow enough without the sanitizers.
if(QVL_SANITIZE OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64" OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  return()
endif()
set(src ${PROJECT_SOURCE_DIR}/src)
set(harness check_ops.c no_cuda.c ${checks})
list(TRANSFORM harness PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
list(APPEND harness ${src}/ops/cpu/cpu.c ${src}/ops/cpu/inputs.c ${src}/ops/cpu/pick.c ${src}/ops/cpu/route.c
     ${src}/ops/cpu/training.c ${src}/ops/slices.c
     ${src}/base/clock.c ${src}/base/error.c ${src}/base/machine.c ${src}/base/pool.c)

add_executable(check_ops_simde ${harness} simde_tier.c)
qvl_kernels(check_ops_simde avx512 simde -O1 -g0 -Wno-psabi -include ${CMAKE_CURRENT_SOURCE_DIR}/simde_avx512.h)
target_include_directories(check_ops_simde PRIVATE ${src} ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(check_ops_simde PRIVATE Threads::Threads m)
set_target_properties(check_ops_simde PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_test(NAME check_ops_avx512_simde COMMAND check_ops_simde avx512)

find_program(AARCH64_CC clang-22 REQUIRED) # Debian's cross GCC is too old for C23
find_program(QEMU_AARCH64 qemu-aarch64 REQUIRED)
include(ExternalProject)
ExternalProject_Add(check_ops_aarch64
  SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/aarch64
  BINARY_DIR ${CMAKE_CURRENT_BINARY_DIR}/aarch64
  CMAKE_ARGS -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=${AARCH64_CC}
             -DCMAKE_C_COMPILER_TARGET=aarch64-linux-gnu
  CMAKE_CACHE_ARGS "-DHARNESS:STRING=${harness}"
  BUILD_ALWAYS ON
  INSTALL_COMMAND "")
add_test(NAME check_ops_neon_qemu COMMAND ${QEMU_AARCH64} ${CMAKE_CURRENT_BINARY_DIR}/aarch64/check_ops neon)
add_test(NAME check_ops_dotprod_qemu
         COMMAND ${QEMU_AARCH64} ${CMAKE_CURRENT_BINARY_DIR}/aarch64/check_ops --only quantised dotprod)
