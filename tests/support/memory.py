import gc
import sys


def live_blocks():
    """Python's allocations, less the attribute names that its method cache holds by the thousand."""
    gc.collect()
    sys._clear_type_cache()
    return sys.getallocatedblocks()
