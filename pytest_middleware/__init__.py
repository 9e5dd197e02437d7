"""The pytest plugin for MPI programs, which `middleware.testing` documents. All of it is private.

pytest loads this in every project, and some have a `middleware` of their own. So it lies outside that
package, and never imports it. Its wrappers are of the old style, the only one that pluggy 1.0 knows.
"""

import sys

# Naming the plugin here keeps pytest out of a plain import. Before version 7, pytest lacks what it needs.
_is_supported = hasattr(sys.modules.get("pytest"), "StashKey")
pytest_plugins = ["pytest_middleware.plugin"] if _is_supported else []
