qvl_probe(engine_probe engine)
qvl_test(test_image_cache engine)
