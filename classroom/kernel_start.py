"""Each kernel runs this as it starts, so that it can advise before any cell has been run."""


def _advise_on_missing_names() -> None:
    import sys

    def advise(result: object) -> None:
        error = getattr(result, "error_in_exec", None)
        if isinstance(error, NameError) and error.name:
            print(
                f"If an earlier cell defines {error.name}, it has not run since the kernel started."
                "\nSelect this cell, choose Run > Run All Above Selected Cell, and run it again."
            )

    # A plain Python in one of JupyterLab's terminals runs this file too.
    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
        shell.events.register("post_run_cell", advise)


_advise_on_missing_names()
