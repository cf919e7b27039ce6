qvl_probe(text_probe text)
