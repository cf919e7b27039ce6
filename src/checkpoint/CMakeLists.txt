qvl_layer(checkpoint
  SOURCES adapter_config.c adapter_files.c
          config.c config_decoder.c config_generation.c config_head.c config_processor.c config_rope.c config_tower.c
          family.c fingerprint.c folder.c hub.c hub_cache.c hub_download.c hub_env.c hub_http.c
          safetensors.c safetensors_header.c settings.c shards.c
          pixel_defaults.c rewrite.c staging.c stash.c
  USES base
  PACKAGES libpcre2-8)
