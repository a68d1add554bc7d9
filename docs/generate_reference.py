"""Write docs/reference.md from the docstrings of the public names. Run it with `make reference`."""

import dataclasses
import inspect
import re
from annotationlib import Format
from collections.abc import Iterator
from pathlib import Path

import cuvee
from cuvee.options import OPTIONS, CommonOptions

REFERENCE_PATH = Path(__file__).with_name("reference.md")
_SECTION_HEADING = re.compile(r"^(\w+)\n-{3,}\n", re.MULTILINE)
_ENTRY = re.compile(r"^(\S.*)\n((?: {4}.*\n?)+)", re.MULTILINE)
_INTRODUCTION = """# Reference

This page is generated from the docstrings by `make reference`. A command has the name of its function or method, and
its flags are the keywords with hyphens; `cuvee COMMAND --help` lists them.

## Common options

`**options` stands for these keywords. Those about reading apply to every table that the call reads.
"""


def format_docstring(docstring: str) -> str:
    """Return a NumPy-style docstring as Markdown."""
    summary, *sections = _SECTION_HEADING.split(docstring)
    blocks = [summary.strip()]
    for heading, body in zip(sections[::2], sections[1::2], strict=True):
        entries = [(names, " ".join(text.split())) for names, text in _ENTRY.findall(body)]
        if heading == "Parameters":
            blocks.append("\n".join(f"- `{names.replace(', ', '`, `')}`: {text}" for names, text in entries))
        else:
            text = " ".join(f"`{name}`: {text}" for name, text in entries) or " ".join(body.split())
            blocks.append(f"**{heading}** {text}")
    return "\n\n".join(blocks)


def format_signature(name: str, function: object) -> str:
    """Return the call with its parameters and their defaults, without annotations."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def describe_callable(name: str, function: object) -> str:
    return f"### {name}\n\n{format_signature(name, function)}\n\n{format_docstring(inspect.getdoc(function))}"


def list_model_classes(base: type) -> Iterator[type]:
    """Yield the subclasses of `base` that the functions under `cuvee.` return."""
    for subclass in sorted(base.__subclasses__(), key=lambda cls: (cls is not cuvee.Model, cls.__name__)):
        if subclass.__module__.startswith("cuvee.models."):
            yield subclass
            yield from list_model_classes(subclass)


def list_blocks() -> Iterator[str]:
    """Yield the headings and paragraphs of the page."""
    public = {name: getattr(cuvee, name) for name in dir(cuvee)}
    yield _INTRODUCTION.strip()
    yield "\n".join(f"- `{name}`: {OPTIONS[name].description}" for name in CommonOptions.__annotations__)
    yield "## Functions"
    yield from (describe_callable(name, value) for name, value in public.items() if inspect.isfunction(value))
    for model_class in (cuvee.BaseModel, *list_model_classes(cuvee.BaseModel)):
        yield f"## {model_class.__name__}\n\n{format_docstring(inspect.getdoc(model_class))}"
        for name, method in vars(model_class).items():
            if not name.startswith("_") and hasattr(method, "__wrapped__") and inspect.isfunction(method):
                yield describe_callable(f"{model_class.__name__}.{name}", method)
    yield "## Predictors, combiners and other classes"
    for name, value in public.items():
        if inspect.isclass(value) and not issubclass(value, cuvee.BaseModel):
            is_settings = dataclasses.is_dataclass(value)
            yield describe_callable(name, value) if is_settings else f"### {name}\n\n{inspect.getdoc(value)}"


def build_reference() -> str:
    """Return the text of the page."""
    return "\n\n".join(list_blocks()) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(build_reference(), encoding="utf-8")
