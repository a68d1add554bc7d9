"""The command that splits a table."""

from pathlib import Path
from typing import Any

from click import Argument

import cuvee
from cuvee.cli.app import COMMON_OPTIONS, command
from cuvee.cli.files import check_table_output
from cuvee.errors import SettingError


@command(
    *(Argument([name]) for name in ("data", "train", "test")),
    options=f"by share cutoff seed user item time {COMMON_OPTIONS}",
)
def split(data: str, train: str, test: str, **options: Any) -> None:
    """Write the training rows of DATA to TRAIN, and its test rows to TEST."""
    from cuvee.data.io.writers import write_table
    from cuvee.utils.formatting import format_count
    from cuvee.utils.progress import log_info

    for output in (train, test):
        check_table_output(output, data)
    if Path(train).resolve() == Path(test).resolve():
        raise SettingError(f"TRAIN and TEST must be different files, got {train} for both.")
    for rows, output in zip(cuvee.split(data, **options), (train, test), strict=True):
        write_table([rows], output)
        log_info(f"Wrote {format_count(len(rows), 'row')} to {output}.")
