"""JupyterLab, on the reader's working copies: `python -m classroom.lab [JupyterLab's options]`."""

import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jupyterlab.labapp import LabApp

from .copies import follow_course
from .notebook_files import keep_pictures, let_exercises_fail


def before_saving(model: dict[str, Any], **_: Any) -> None:
    if model.get("type") == "notebook" and model.get("content"):
        keep_pictures(model["content"])
        let_exercises_fail(model["content"])


def main(arguments: list[str]) -> None:
    news: list[str] = []
    follow_course(news.append)
    os.environ.setdefault("PYTHONSTARTUP", str(Path(__file__).with_name("kernel_start.py")))
    hook = "--ContentsManager.pre_save_hook=classroom.lab.before_saving"
    server = LabApp.initialize_server(argv=[hook, *arguments])
    if server.file_to_run:  # Jupyter opens that file, but would print the address of chapter 0
        file = Path(os.path.relpath(server.file_to_run, server.root_dir))
        server.default_url = f"{server.base_url}lab/tree/{quote(file.as_posix())}"
    for message in news:  # once the server's own start-up lines have gone by
        server.io_loop.add_callback(print, f"run.py: {message}", file=sys.stderr, flush=True)
    server.start()


if __name__ == "__main__":
    main(sys.argv[1:])
