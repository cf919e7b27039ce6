qvl_probe(prompt_probe prompt)
