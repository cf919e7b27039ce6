"""Writes goldens/ from live transformers: `make goldens`."""

import tempfile
from pathlib import Path

from parity import golden_set
from parity.reference import write_references


def main() -> None:
    for name in golden_set.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, requests = golden_set.write_inputs(name, Path(folder))
            write_references(golden_set.golden_path(name), checkpoint, requests, golden_set.TOP)
        print(golden_set.golden_path(name))


if __name__ == "__main__":
    main()
