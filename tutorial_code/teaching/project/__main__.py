"""`python3 run.py check FILE`."""

import argparse
import sys

from . import STAGES, judge


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python3 run.py check",
        description="Judge your own load_model and generate, in these stages: "
        f"{', '.join(stage.name for stage in STAGES)}. The exit status is 0 only if all pass.",
    )
    parser.add_argument("file", metavar="FILE", help="your Python file, such as mine.py")
    try:
        return 0 if judge(parser.parse_args(arguments).file) else 1
    except KeyboardInterrupt:
        print("\nThe check was interrupted.")
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
