"""The command line. Each flag is the Python keyword of the same name, and the commands hold no logic."""

import gc
import os
import sys
from typing import NoReturn

from cuvee.cli.app import app
from cuvee.cli.commands import demo, evaluate, fit, predict, recommend, serve, split  # noqa: F401
from cuvee.errors import CuveeError
from cuvee.options import use_flag_names


def main() -> None:
    gc.set_threshold(100_000)  # a collection during the libraries' imports finds nothing, and slows them by a fifth
    try:
        with use_flag_names():
            app(prog_name="cuvee")
    except CuveeError as error:
        _exit_with_error(str(error))
    except MemoryError:
        _exit_with_error("There is not enough memory. Try --effort quick, or fewer rows.")
    except OSError as error:
        # The rest of the output buffer could not be written either.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _exit_with_error(str(error))


def _exit_with_error(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
