"""A model's query methods over HTTP. docs/server.md describes the routes."""

from cuvee.utils.atomic_write import PathLike
from cuvee.utils.optional_dependencies import require_extra
from cuvee.utils.progress import quietly


def serve(
    model: PathLike,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    workers: int = 1,
    token: str | None = None,
    access_log: bool = False,
    quiet: bool = False,
) -> None:
    """Serve a saved model over HTTP until interrupted, and reload it whenever it changes.

    Parameters
    ----------
    model : str or os.PathLike
        A model file, or the directory of a partitioned model, all of whose partitions each worker then loads.
    host : str
        The address to listen on. Any address other than loopback requires a token.
    port : int
        The port to listen on. With 0, a free port is chosen and logged.
    workers : int
        The number of worker processes, which share the model's memory.
    token : str, optional
        The bearer token that requests must send. Default: the environment variable CUVEE_TOKEN.
    access_log : bool
        Write a line for each request to standard error.
    quiet : bool
        Show no informational log messages.

    Raises
    ------
    SettingError
        If an option is invalid, or the address cannot be bound.
    ModelFileError
        If the file does not hold a model when the server starts.
    CuveeError
        If a worker process fails to start.
    """
    require_extra("server", "cloudpickle", "prometheus_client", "pydantic", "starlette", "uvicorn")
    from cuvee.server.runner import run_server

    with quietly(quiet):
        run_server(model, host, port, workers, token, access_log)
