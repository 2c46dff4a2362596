"""The judge of the course's project, in which the reader writes minimal.py from a blank file.

    report = judge("mine.py")  # prints each stage's verdict; true if all six pass

judging.py starts child.py, which takes the reader's file (answer.py) through stages.py.
"""

from .judging import Report, judge
from .stages import STAGES, Stage

__all__ = ["STAGES", "Report", "Stage", "judge"]
