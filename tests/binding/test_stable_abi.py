"""The core must run on Python 3.11, whichever Python's headers it was built with."""

import ctypes
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[2] / "middleware/binding"
OWN_HEADERS = sysconfig.get_path("include")

# What newer headers define, for a machine that has none.
NEWER_PYTHON_H = """
#include_next <Python.h>
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#undef PyObject_DelAttr
#undef PyObject_DelAttrString
#define Py_RETURN_NONE return Py_None
#define Py_RETURN_TRUE return Py_True
#define Py_RETURN_FALSE return Py_False
#define Py_RETURN_NOTIMPLEMENTED return Py_NotImplemented
"""

EVERY_MACRO = """
Py_RETURN_NONE; Py_RETURN_TRUE; Py_RETURN_FALSE; Py_RETURN_NOTIMPLEMENTED; Py_RETURN_RICHCOMPARE(a, b, op);
PyObject_DelAttr(a, b); PyObject_DelAttrString(a, b);
"""

UNCOUNTED = r"return[\s(]*(?:PyObject\s*\*[\s()]*)?&_Py_\w+Struct"
MISSING_IN_3_11 = r"\b(?:PyObject_DelAttr\w*|Py_GetConstant\w*)"


def installed_headers():
    """Those of the system's, pyenv's and uv's Pythons from 3.12 on, one folder for each version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    prefixes = [Path("/usr"), Path("/usr/local"), *pyenv.glob("versions/*")]
    prefixes += Path("~/.local/share/uv/python").expanduser().glob("*")
    found = (
        header.parent for prefix in prefixes for header in prefix.glob("include/python3.1[2-9]/Python.h")
    )
    return {folder.name: folder for folder in found}


HEADERS = installed_headers()


def compiler(folders, *arguments, text=""):
    command = [*shlex.split(os.environ.get("CC", "gcc")), "-DPy_LIMITED_API=0x030B0000"]
    command += [*(f"-I{folder}" for folder in folders), *arguments]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, timeout=120)


def test_every_source_gets_python_h_through_binding_h():
    including = [path.name for path in SOURCES.glob("*.[ch]") if "<Python.h>" in path.read_text()]
    assert including == ["binding.h"]


@pytest.mark.parametrize("version", ["imitated", *HEADERS])
def test_macros_expand_to_code_that_is_right_on_3_11(version, tmp_path):
    (tmp_path / "Python.h").write_text(NEWER_PYTHON_H)
    folders = [HEADERS[version]] if version in HEADERS else [tmp_path, OWN_HEADERS]
    text = f'#include "{SOURCES}/binding.h"\nOUR_CODE{EVERY_MACRO}'
    expanded = compiler(folders, "-E", "-P", "-", text=text).stdout.partition("OUR_CODE")[2]
    assert "Py_NewRef" in expanded and not re.findall(f"{UNCOUNTED}|{MISSING_IN_3_11}", expanded)


@pytest.mark.job  # compiling takes too long for the quick selection
@pytest.mark.skipif(not HEADERS, reason="found no headers of Python 3.12 or later")
def test_a_build_with_the_newest_headers_finds_all_its_symbols(tmp_path):
    sources, library = SOURCES.parent.glob("**/*.c"), tmp_path / "core.so"
    compiler([HEADERS[max(HEADERS)]], "-shared", "-fPIC", "-fvisibility=hidden", *sources, "-o", library)
    ctypes.CDLL(str(library), os.RTLD_NOW)
