"""`python -m stillrun`."""

import sys

from stillrun._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
