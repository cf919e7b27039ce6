qvl_probe(media_probe media)
