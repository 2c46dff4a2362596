"""Where --output leads, and how a file there outlasts whatever ends the run."""

import json
import os
import stat
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from .arguments import flags_that_shape_rows
from .output import OrderedOutput
from .records import PromptRecord
from .resuming import Bookmark, digest_of, rows_in_turn, rows_of_certain_place, size_of_lines
from .terminal import say

PARTIAL, BOOKMARK, NEW_BOOKMARK = ".partial", ".resume", ".resume.new"


def check_output(options: Namespace) -> None:
    """Refuse now what would otherwise fail, or do harm, after the model has loaded."""
    if options.output in (None, "-"):
        if sys.stdout is None:
            raise ValueError("stdout is closed; name a file with --output")
        return
    path = Path(options.output)
    if path.is_dir():
        raise ValueError(f"--output {path} is a folder")
    if path.is_file():
        if _same_file(path, sys.stdin if options.prompts_file == "-" else options.prompts_file):
            raise ValueError(f"--output {path} is the file of prompts")
        if not options.overwrite and not options.resume:
            raise ValueError(_exists_already(path))
    if target := _target_of(path):
        if not target.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {target.parent}")
        for needed in (target, target.parent):
            if needed.exists() and not os.access(needed, os.W_OK):
                raise ValueError(f"cannot write {path}: permission denied for {needed.absolute()}")
    elif options.resume:
        raise ValueError(f"--resume needs a file, but {path} is a device, a pipe or stdout")


@contextmanager
def open_output(options: Namespace, prompts: Iterable[PromptRecord]) -> Iterator[OrderedOutput]:
    if options.output in (None, "-"):
        yield OrderedOutput("stdout", sys.stdout)
    elif target := _target_of(Path(options.output)):
        with closing(ResultFile(target, options, prompts)) as output:
            if options.resume:
                output.resume(prompts)
            yield output
    else:
        with open(options.output, "w", encoding="utf-8", newline="\n") as stream:
            yield OrderedOutput(options.output, stream)


class ResultFile(OrderedOutput):
    """Rows in a file, which is not touched until there is something to put in it.

    Rows that are to replace a file go to FILE.partial. Until the last row is in, the file that
    gets them has a `Bookmark` beside it, whose name ends in .resume.
    """

    def __init__(self, target: Path, options: Namespace, prompts: Iterable[PromptRecord]) -> None:
        self._target, self._options = target, options
        self._bookmark = Bookmark(flags_that_shape_rows(options), digest_of(prompts))
        self._kept_bytes, self._started = 0, False
        partial = _beside(target, PARTIAL)
        earlier = {path: Bookmark.read(_beside(path, BOOKMARK)) for path in (target, partial)}
        if partial.exists():
            if not earlier[partial] and partial.stat().st_size:
                raise ValueError(f"{partial} is in the way, and is not from an unfinished run")
            if not options.overwrite and not options.resume:
                raise ValueError(_exists_already(partial))
        # The file that --overwrite is to replace may look like this job's, so only a bookmark
        # shows that there is a run to carry on from.
        replacing = options.overwrite and not (options.resume and earlier[target])
        self._path = partial if partial.exists() or (replacing and target.exists()) else target
        self._earlier = earlier[self._path]
        super().__init__(str(self._path), _lock(self._path) if self._path.exists() else None)

    def resume(self, prompts: Iterable[PromptRecord]) -> None:
        """Take over the rows of an earlier run, if there was one."""
        if not self._file:
            if self._target.exists():
                say(f"note: there is no unfinished run, so all of {self._target} is made again")
            return
        if self._earlier:
            self._earlier.check_same_job(self._bookmark, self._path)
            self._bookmark.later = self._earlier.later
        self._turn = rows_in_turn(self._path, prompts, self._earlier)
        if self._turn and not self._earlier:
            say(f"note: nothing records which flags made {self.name}, so they are not checked")
            if self._options.seed is not None:
                self._turn = rows_of_certain_place(prompts, self._turn)
        self._kept_bytes = size_of_lines(self._path, self._turn)
        self._waiting = {row: line for row, line in self._bookmark.later if row >= self._turn}
        self._finished = dict.fromkeys(self._waiting)
        say(f"note: keeping {self._turn + len(self._finished)} rows of {self.name}")

    def complete(self) -> None:
        super().complete()
        os.fsync(self._open().fileno())  # or a power cut could leave neither the old nor the new
        _beside(self._target, BOOKMARK).unlink(missing_ok=True)
        if self._path != self._target:
            self.close()  # Windows cannot rename an open file
            self._path.replace(self._target)
        for ending in (NEW_BOOKMARK, PARTIAL + BOOKMARK, PARTIAL + NEW_BOOKMARK):
            _beside(self._target, ending).unlink(missing_ok=True)

    def save_finished_rows(self, n: int = 1) -> str:
        saved = super().save_finished_rows(n)
        if self._path != self._target and self._target.exists():
            saved += f"; {self._target} is unchanged"
        return saved + ("; add --resume to carry on" if self._started else "")

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _before_writing_out_of_turn(self) -> None:
        if self._finished and (self._started or not self._failed):
            self._open()
            self._bookmark.later = [(row, self._waiting[row]) for row in sorted(self._finished)]
            self._bookmark.in_turn = self._turn
            self._write_bookmark()

    def _open(self) -> TextIO:
        if not self._file:
            # This also protects a file that has appeared since the check.
            _create(self._path, like=self._target)
            self._file = _lock(self._path)
        if not self._started:
            self._file.truncate(self._kept_bytes)  # the bookmark still has any later rows
            self._write_bookmark()
            self._started = True
        return self._file

    def _write_bookmark(self) -> None:
        new = _beside(self._path, NEW_BOOKMARK)
        try:
            new.unlink(missing_ok=True)
            _create(new, like=self._path)
            with new.open("w", encoding="ascii") as file:
                json.dump(vars(self._bookmark), file)
                file.flush()
                os.fsync(file.fileno())
            new.replace(_beside(self._path, BOOKMARK))
        finally:
            new.unlink(missing_ok=True)


def _target_of(path: Path) -> Path | None:
    """The file behind any link, or None for what can be neither read back nor replaced."""
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    # /dev/stdout may lead to a file, but whoever opened it would not see its replacement.
    is_stream = path.exists() and (not target.is_file() or _same_file(path, sys.stdout))
    return None if is_stream else target


def _beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def _exists_already(path: Path) -> str:
    return f"{path} exists already; add --overwrite to replace it, or --resume to carry on"


def _same_file(path: Path, other: str | TextIO | None) -> bool:
    with suppress(OSError):
        if other is not None:
            status = os.stat(other if isinstance(other, str) else other.fileno())
            return os.path.samestat(path.stat(), status)
    return False


def _create(path: Path, like: Path) -> None:
    """Make an empty file that is open to the same people as `like`, if that exists."""
    old = like.stat() if like.exists() else None
    path.touch(stat.S_IMODE(old.st_mode) if old else 0o666, exist_ok=False)
    if old and sys.platform != "win32":
        with suppress(OSError):  # not every user or file system may
            path.chmod(stat.S_IMODE(old.st_mode))
            os.chown(path, -1, old.st_gid)
            os.chown(path, old.st_uid, -1)


def _lock(path: Path) -> TextIO:
    """Open a file for appending. Two runs that both did so would mix their rows."""
    file = path.open("a", encoding="utf-8", newline="\n")
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise ValueError(f"another run is writing {path}") from None
        except OSError:
            pass  # some network file systems have no locks
    return file
