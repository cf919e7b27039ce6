# For the processor that builds it, so only `make bench` asks for it.
add_executable(speed_limits EXCLUDE_FROM_ALL main.c peaks.c ../engine/costs.c)
target_link_libraries(speed_limits PRIVATE qvl_engine)
set_target_properties(speed_limits PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set_source_files_properties(peaks.c PROPERTIES COMPILE_OPTIONS -march=native)
