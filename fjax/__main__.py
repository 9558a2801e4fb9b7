"""`python -m fjax` is the `fjax` command."""

import sys

from fjax._command import main

if __name__ == "__main__":
    sys.exit(main())
