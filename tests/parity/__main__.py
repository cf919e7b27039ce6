import sys

from parity.live import main

sys.exit(main())
