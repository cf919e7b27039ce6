qvl_layer(model
  SOURCES decoder.c edits.c experts.c load.c lora.c manifest.c patches.c rope.c sources.c tower.c
          values.c
  USES ops checkpoint)
