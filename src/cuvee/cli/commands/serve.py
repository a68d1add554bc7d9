"""The commands for deployment."""

from typing import Any

from click import Option

import cuvee
from cuvee.cli.app import MODEL_FILE, command
from cuvee.cli.options import create_single_flag


@command(
    MODEL_FILE,
    create_single_flag(
        "--host", default="127.0.0.1", help="The address to listen on. Beyond loopback, set CUVEE_TOKEN."
    ),
    create_single_flag("--port", type=int, default=8000, help="The port, or 0 for any free one. Default: 8000."),
    create_single_flag(
        "--workers", type=int, default=1, help="The number of processes, which share one copy of the model."
    ),
    Option(["--access-log"], is_flag=True, help="Log each request."),
    options="quiet",
)
def serve(model: str, **options: Any) -> None:
    """Serve a model's methods over HTTP."""
    cuvee.serve(model, **options)


@command(options="quiet")
def precompile(**options: Any) -> None:
    """Compile every kernel into the cache, for example while building a container image."""
    from cuvee.precompilation import precompile_kernels

    precompile_kernels()
