"""`qvl train` through the Python package: python -m bench.python_trainer METHOD [FLAG]..."""

import sys
from typing import Any

import qvl
from bench.python_batch import parse_flags

if __name__ == "__main__":
    method: Any = sys.argv[1]
    qvl.train(method, **parse_flags(sys.argv[2:]))
