"""The chapters in people's hands: a reader's working copies, and a teacher's handouts and marks."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
COURSE = ROOT / "notebooks"
MINE = ROOT / "my_notebooks"


class Refusal(Exception):
    """Something that the user can put right, said without a traceback."""
