"""Exits non-zero unless a test in the given JUnit file passed: pytest is content when all of them skip."""

import sys
from xml.etree import ElementTree

cases = ElementTree.parse(sys.argv[1]).iter("testcase")
if not any({part.tag for part in case}.isdisjoint({"skipped", "failure", "error"}) for case in cases):
    sys.exit(f"Every test in {sys.argv[1]} was skipped")
