"""The GIL guards the core's state, so free-threaded Python must have it on."""

import subprocess
import sys
import sysconfig

import pytest

pytestmark = pytest.mark.skipif(
    not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free-threaded Python"
)


def load_the_core(*options):
    program = "import sys, middleware.binding._core; print(sys._is_gil_enabled())"
    return subprocess.run(
        [sys.executable, *options, "-c", program], capture_output=True, text=True, timeout=60, check=False
    )


def test_loading_the_core_turns_the_gil_on():
    result = load_the_core()
    assert result.stdout == "True\n" and "has been enabled" in result.stderr


def test_with_the_gil_on_from_the_start_there_is_no_warning():
    result = load_the_core("-X", "gil=1")
    assert (result.stdout, result.stderr) == ("True\n", "")


def test_with_the_gil_forced_off_the_import_is_refused():
    assert "ImportError: middleware needs the GIL" in load_the_core("-X", "gil=0").stderr
