"""The files through which a plain pytest run directs a job that it launched, and hears back."""

import json
from dataclasses import asdict
from pathlib import Path

from .outcome import Outcome


class Orders:
    """A folder with the tests that a job is to run, and a growing list of their outcomes."""

    def __init__(self, folder: Path) -> None:
        orders = json.loads((folder / "orders.json").read_text())
        self.ranks: int = orders["ranks"]
        self.files: list[str] = orders["files"]
        self.tests: list[str] = orders["tests"]
        self._outcomes = folder / "outcomes.jsonl"
        self._bytes_read = 0

    @classmethod
    def write(cls, folder: Path, ranks: int, files: list[str], tests: list[str]) -> "Orders":
        (folder / "orders.json").write_text(json.dumps({"ranks": ranks, "files": files, "tests": tests}))
        (folder / "outcomes.jsonl").touch()
        return cls(folder)

    def answer(self, test: str, phase: str, outcome: Outcome) -> None:
        with self._outcomes.open("a") as file:
            file.write(json.dumps([test, phase, asdict(outcome)]) + "\n")

    def new_answers(self) -> dict[tuple[str, str], Outcome]:
        """The outcomes written since the last call, by test and phase."""
        with self._outcomes.open("rb") as file:
            file.seek(self._bytes_read)
            lines = file.read().split(b"\n")[:-1]  # the last is empty, or still being written
        self._bytes_read += sum(len(line) + 1 for line in lines)
        return {(test, phase): Outcome(**fields) for test, phase, fields in map(json.loads, lines)}
