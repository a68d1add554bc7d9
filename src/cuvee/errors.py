"""The errors that a user can correct. The command line shows each as one message, without a traceback."""


class CuveeError(Exception):
    """The base class of every error that cuvee raises deliberately."""


class DataError(CuveeError, ValueError):
    """A table or file is invalid or ambiguous."""


class SettingError(CuveeError, ValueError):
    """An option has an invalid value."""


class ModelFileError(CuveeError):
    """A model cannot be saved to a file, or a file holds no usable model."""


class UnknownOptionError(SettingError, TypeError):
    """A function or method was given an option that it does not have."""


class NoTestRowsError(DataError):
    """A test table has no row that the model can be evaluated on."""
