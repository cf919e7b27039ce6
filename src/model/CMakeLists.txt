qvl_layer(model
  SOURCES decoder.c experts.c load.c lora.c manifest.c patches.c rope.c sources.c tower.c
  USES ops checkpoint)
