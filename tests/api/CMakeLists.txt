qvl_test(choice_test api)

# These need a checkpoint, so pytest runs them. They link libqvl.so, as a user's program would.
qvl_probe(events_probe shared)
qvl_probe(qvl_h_test shared)
target_link_libraries(qvl_h_test PRIVATE PkgConfig::cmocka Threads::Threads)
