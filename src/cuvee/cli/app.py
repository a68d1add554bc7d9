"""The application, and the decorator that builds a command from the option definitions."""

import signal
from collections.abc import Callable, Sequence
from typing import Any

import click

import cuvee
from cuvee.cli.options import convert_values, create_flags

RUN_OPTIONS = "threads quiet"
COMMON_OPTIONS = (
    f"encoding delimiter has_header missing_values time_format layout date_order decimal time_unit {RUN_OPTIONS}"
)
FEATURE_TABLES = "users items tasks queries static"
MODEL_FILE = click.Argument(["model"])
DATA_FILES = click.Argument(
    ["data"], nargs=-1, required=True, callback=lambda _, __, paths: list(paths) if len(paths) > 1 else paths[0]
)
"""One table, which may be in several files, since a shell expands a glob pattern."""


@click.group(no_args_is_help=True, context_settings={"max_content_width": 120, "help_option_names": ["-h", "--help"]})
@click.version_option(cuvee.__version__, message="cuvee %(version)s")
def app() -> None:
    """Predict ratings, clicks and top-N lists from a table.

    A table is a file, a directory of files, a quoted glob pattern, or - for standard input.
    """


def command(*parameters: click.Parameter, options: str = "") -> Callable[[Callable[..., None]], click.Command]:
    """Register a function as a command with `parameters`, and with a flag for each keyword in `options`.

    The function receives its parameters, and the options that were given as the values of their Python keywords.
    """

    def register(function: Callable[..., None]) -> click.Command:
        keywords: Sequence[str] = options.split()

        def run_command(**values: Any) -> None:
            from cuvee.utils.progress import quietly

            values = convert_values(function.__name__, keywords, values)
            try:
                with quietly(values.get("quiet", False)):
                    function(**values)
            except KeyboardInterrupt:  # click would exit with status 1, which a shell does not take for an interrupt
                raise click.exceptions.Exit(128 + signal.SIGINT) from None

        flags = [flag for keyword in keywords for flag in create_flags(function.__name__, keyword)]
        name = function.__name__.replace("_", "-")
        registered = click.Command(name, callback=run_command, params=[*parameters, *flags], help=function.__doc__)
        app.add_command(registered)
        return registered

    return register
