"""The Python types over the C core, and the one wait loop. No MPI."""

import sys

# Free-threaded Python turns the GIL on when it loads the core, unless it was told never to.
if getattr(sys.flags, "gil", None) == 0:
    raise ImportError("middleware needs the GIL, which guards its requests: drop PYTHON_GIL=0 or -X gil=0")
