"""Times qvl beside its peers: `make bench`."""
