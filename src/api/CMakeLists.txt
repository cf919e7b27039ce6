qvl_layer(api
  SOURCES adapters.c bindings.c choice.c config_file.c constraint.c export.c fingerprint.c format.c inputs.c inspect.c instance.c live.c logprobs.c
          merge.c metrics.c options.c params.c parser.c pooling.c pooling_prompts.c pooling_results.c
          render.c reply.c request.c rule.c schema.c scores.c
          tokenize.c tools.c training.c training_options.c update.c
  USES base checkpoint engine media prompt text train
  PACKAGES libcrypto libutf8proc yaml-0.1)
target_include_directories(qvl_api PUBLIC ${PROJECT_SOURCE_DIR}/include)

# libqvl.so. Hidden visibility leaves only the names of qvl.h exported.
add_library(qvl_shared SHARED $<TARGET_OBJECTS:qvl_api>)
target_link_libraries(qvl_shared PRIVATE qvl_api)
target_include_directories(qvl_shared INTERFACE ${PROJECT_SOURCE_DIR}/include)
set_target_properties(qvl_shared PROPERTIES OUTPUT_NAME qvl SOVERSION ${PROJECT_VERSION_MAJOR}
                                            LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
