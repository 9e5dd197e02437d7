"""The manual's code blocks, so that a test runs what a reader would copy."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, heading, language):
    """The blocks between that heading and the next of the second level. `language` is a pattern."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    (section,) = re.findall(rf"(?ms)^##? {re.escape(heading)}\n(.*?)(?=^## |\Z)", text)
    return re.findall(rf"(?ms)^```(?:{language})\n(.*?)^```$", section)
