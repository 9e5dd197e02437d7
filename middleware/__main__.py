"""`python -m middleware`: reports on this installation, and tests it."""

import sys

from .doctor.report import main

if __name__ == "__main__":
    sys.exit(main())
