qvl_probe(engine_probe engine)
