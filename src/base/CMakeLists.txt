qvl_layer(base
  SOURCES arena.c buffer.c clock.c error.c file.c hash.c json.c machine.c pool.c reporter.c
  PACKAGES jansson libcrypto
  LIBRARIES Threads::Threads m)
