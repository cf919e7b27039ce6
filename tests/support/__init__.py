"""What the tests, the parity check and the benchmark share: checkpoints, media and a way to run qvl."""
