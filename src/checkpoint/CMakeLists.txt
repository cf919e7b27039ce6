qvl_layer(checkpoint
  SOURCES config.c config_decoder.c config_generation.c config_processor.c config_rope.c config_tower.c
          family.c fingerprint.c folder.c safetensors.c safetensors_header.c settings.c shards.c
  USES base)
