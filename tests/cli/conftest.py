"""Fixtures that run the command line in this process, since a new process takes seconds to start."""

import io
import shlex
import sys
from typing import NamedTuple

import polars as pl
import pytest

from cuvee.cli import main


class Result(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command line in an empty directory and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(line, expected_status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["cuvee", *shlex.split(line)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = Result(exit_info.value.code, *capsys.readouterr())
        assert result.status == expected_status, result.stderr
        return result

    return run


@pytest.fixture
def read_output(run_command):
    """Return a function that runs a command line and parses the CSV on its standard output."""
    return lambda line: pl.read_csv(io.StringIO(run_command(line).stdout))
