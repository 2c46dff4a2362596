"""The one loop: schedule, run, update. Start at `engine.py`."""
