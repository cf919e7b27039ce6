qvl_test(test_base base)
qvl_test(test_machine base)
