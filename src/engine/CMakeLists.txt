qvl_layer(engine
  SOURCES engine.c image_cache.c kv_pool.c plan.c request.c sampler.c scheduler.c step.c
  USES model)
