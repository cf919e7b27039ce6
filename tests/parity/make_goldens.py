"""Writes goldens/ from live transformers and PEFT: `make goldens`."""

import tempfile
from pathlib import Path

from parity import adapter_set, golden_set, peft_reference, pooling_reference, pooling_set
from parity.reference import write_references


def main() -> None:
    for name in golden_set.NAMES:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint, requests = golden_set.write_inputs(name, Path(folder))
            write_references(golden_set.golden_path(name), checkpoint, requests, golden_set.TOP)
        print(golden_set.golden_path(name))
    peft_reference.write_goldens()
    print(adapter_set.GOLDEN)
    pooling_reference.write_goldens()
    print(pooling_set.GOLDEN)


if __name__ == "__main__":
    main()
