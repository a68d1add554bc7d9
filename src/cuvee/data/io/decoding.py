"""Decoding of text files."""

import codecs
from mmap import mmap
from typing import cast

import numpy as np

from cuvee.errors import DataError, SettingError
from cuvee.options import format_option, get_read_options
from cuvee.utils import progress

type Buffer = bytes | mmap

_WINDOWS_1252_ERRORS = "cuvee.cp1252"
"""The name of an error handler that decodes invalid bytes as Windows-1252."""
_MAX_ACCIDENTAL_UTF8_RATIO = 0.1
"""In Windows-1252, a pair such as `ß“` is valid UTF-8 by accident, but rare beside the bytes that are invalid."""
_MAX_NUL_FRACTION = 0.001
"""Text with more NUL characters is binary data or UTF-16. Fewer are removed."""


def _decode_as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    error = cast(UnicodeDecodeError, error)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_1252_ERRORS, _decode_as_windows_1252)


def convert_to_utf8(content: Buffer, name: str) -> tuple[Buffer, str | None]:
    """Return `content` as UTF-8 without a byte-order mark, and its encoding unless that is UTF-8."""
    requested_encoding = get_read_options().get("encoding")
    if requested_encoding is None and _is_plain_utf8(content):
        return content, None
    try:
        encoding = codecs.lookup(requested_encoding or _select_default_encoding(content, name)).name
        is_lenient = requested_encoding is None and encoding != "utf-16"
        text = str(content, encoding, _WINDOWS_1252_ERRORS if is_lenient else "strict")
    except LookupError, TypeError:
        raise SettingError(
            f"{format_option('encoding')} must name a text encoding such as 'cp1252', got {requested_encoding!r}."
        ) from None
    except UnicodeDecodeError as error:
        line_number = content[: error.start].count(b"\n") + 1
        raise DataError(
            f"In {name}, line {line_number} is not valid {encoding}. Name the file's {format_option('encoding')}."
        ) from None
    if text.count("\0") > max(1, _MAX_NUL_FRACTION * len(text)):
        raise DataError(
            f"{name} is neither text nor a known kind of table. Save it as UTF-8 CSV or as Parquet, or name its "
            f"encoding, as in {format_option('encoding', 'utf-16-le')}."
        )
    text = text.removeprefix("\ufeff").replace("\0", "")
    return text.encode(), None if encoding.startswith("utf-8") else encoding


def _is_plain_utf8(content: Buffer) -> bool:
    """Return whether `content` is valid UTF-8 without a byte-order mark or NUL, so that it needs no copy."""
    if np.frombuffer(content, np.int8).min(initial=1) > 0:  # ASCII
        return True
    try:
        str(content, "utf-8")
    except UnicodeDecodeError:
        return False
    return content[:3] != codecs.BOM_UTF8 and content.find(b"\0") < 0


def _select_default_encoding(content: Buffer, name: str) -> str:
    """Return UTF-16 after its byte-order mark, Windows-1252 if the non-ASCII bytes are not UTF-8, or else UTF-8."""
    if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    valid_text = str(content, "utf-8", "ignore")
    if invalid_byte_count := len(content) - len(valid_text.encode()):
        multibyte_count = len(valid_text) - len(valid_text.encode("ascii", "ignore"))
        if multibyte_count < _MAX_ACCIDENTAL_UTF8_RATIO * invalid_byte_count and content[:3] != codecs.BOM_UTF8:
            return "cp1252"
        progress.log_info(f"{name} is UTF-8 except for {invalid_byte_count:,} of its bytes, read as Windows-1252.")
    return "utf-8"
