"""The version number, in a module that every layer can import."""

__version__ = "0.2.0"
