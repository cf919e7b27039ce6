qvl_probe(text_probe text)
qvl_test(test_text text)
qvl_probe(grammar_probe text)
