qvl_probe(media_probe media)
qvl_test(test_media media)
