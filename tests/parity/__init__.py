"""Compares qvl with transformers: live in `make parity`, and through goldens in `make test`."""
