qvl_layer(prompt
  SOURCES audit.c chat.c expand.c given.c items.c load.c messages.c options.c pictures.c prompt.c repeats.c sequel.c
          table.c thinking.c timeline.c turns.c videos.c
  USES base checkpoint media text)
