"""The agreement between the commands' flags and the Python keywords."""

import inspect
import subprocess
import sys

import pytest

import cuvee
from cuvee.cli.app import app
from cuvee.cli.options import convert_values
from cuvee.options import CommonOptions

COMMAND_LINE_ONLY = {
    "as_json",
    "output",
    "client",
    "ids",
    "model",
    "part",
    "table",
    "tables",
    "test",
    "train",
    "user_ids",
}
PYTHON_ONLY = {"self", "predictors", "combiners", "by", "token", "table", "queries", "ids", "model"}


def list_implementations(name):
    """Return the function, or the methods of all kinds of model, that the command `name` calls."""
    if name in dir(cuvee):
        return [getattr(cuvee, name)]
    model_types = [cuvee.BaseModel]
    for model_type in model_types:
        model_types += model_type.__subclasses__()
    return [vars(model_type)[name] for model_type in model_types[1:] if name in vars(model_type)]


@pytest.mark.parametrize("name", sorted(set(app.commands) - {"demo", "precompile"}))
def test_flags_and_keywords_match(name):
    functions = list_implementations(name.replace("-", "_"))
    keywords = {keyword for function in functions for keyword in inspect.signature(function).parameters}
    flags = {parameter.name.removesuffix("_switch") for parameter in app.commands[name].params}
    assert flags - keywords - COMMAND_LINE_ONLY == set()
    assert keywords - flags - PYTHON_ONLY - set(CommonOptions.__annotations__) == set()


@pytest.mark.parametrize(
    ("keyword", "arguments", "expected"),
    [
        ("item_filter", ("brand=a", "brand=b=c", "title=a..z"), {"brand": ["a", "b=c"], "title": ["a..z"]}),
        ("item_filter", ("price=-1.5..1e3",), {"price": {"min": "-1.5", "max": "1e3"}}),
        ("item_filter", ("price=...5",), {"price": {"min": None, "max": ".5"}}),
        ("item_filter", ("day=2024-01-31..",), {"day": {"min": "2024-01-31", "max": None}}),
        ("max_per", ("category=2",), {"category": 2}),
        ("types", ("a=b=text",), {"a=b": "text"}),
        ("context", ("url=/?page=2",), {"url": "/?page=2"}),
    ],
)
def test_assignments_become_a_mapping(keyword, arguments, expected):
    assert convert_values("recommend", [keyword], {keyword: arguments}) == {keyword: expected}


def test_every_command_has_help(run_command):
    assert run_command("--version").stdout == f"cuvee {cuvee.__version__}\n"
    assert {name for name in app.commands if f"cuvee {name} " in run_command(f"{name} -h").stdout} == set(app.commands)


def test_help_imports_no_numerical_library():
    command = [sys.executable, "-X", "importtime", "-m", "cuvee", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in result.stdout and "click" in result.stderr
    assert not any(name in result.stderr for name in ("numpy", "polars", "numba"))


@pytest.mark.parametrize("name", ["fit-tasks", "fit-ranking", "fit-series"])
def test_required_column_has_no_switch(run_command, name):
    assert "No such option" in run_command(f"{name} rows.csv -o model --no-target", 2).stderr
