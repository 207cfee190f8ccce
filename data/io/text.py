"""Turns the bytes of a list or an annotation file into text."""

from __future__ import annotations

import codecs
import re
import unicodedata

import chardet

from towers.errors import UserError

# What editors and spreadsheets save. Each rarer candidate would make short lists harder to tell.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1251", "gb18030", "big5", "cp949", "cp932"),
)
_FOREIGN_WORD = re.compile(rb"(?<![A-Za-z])[A-Za-z]*+[\x80-\xff][\x40-\xff]*")


def decode_text(data: bytes, file: str, encoding: str | None = None) -> tuple[str, str]:
    """The text, and a note for the user if it was not Unicode."""
    encoding = None if data.startswith(codecs.BOM_UTF8) else encoding  # That mark is never wrong.
    taken = (
        encoding
        or (
            chardet.detect(_telling(data), include_encodings=_ENCODINGS, max_bytes=2**24)[
                "encoding"
            ]
        )
    )
    if taken is None:
        raise UserError(f"{file} is not plain text. Save it as CSV in UTF-8.")
    try:
        text = _plain_text(data.decode(taken), file)
    except LookupError:
        raise UserError(
            f"There is no encoding {taken!r}. Give --encoding a name such as cp1252, cp1250, "
            "cp1251, gbk, big5, cp949 or shift_jis."
        ) from None
    except UnicodeError:
        raise UserError(
            f"{file} is not text in {taken}. Save it as CSV in UTF-8, or give its --encoding."
        ) from None
    if text.isascii() or codecs.lookup(taken).name.startswith("utf"):
        return text, ""
    word = next(word for word in re.split(r"[ -/:-@\n\t|]", text) if not word.isascii())
    return text, (
        f"{file} is not Unicode, and was read as {taken}, as in {word[:30]!r}. "
        "If that is wrong, give --encoding."
    )


def _telling(data: bytes) -> bytes:
    """Each word that is not ASCII, once. Among thousands of paths, the detector overlooks them."""
    if b"\0" in data:  # UTF-16 and UTF-32 have no words in this sense.
        return data
    return b"" if data.isascii() else b"\n".join(dict.fromkeys(_FOREIGN_WORD.findall(data)))


def _plain_text(text: str, file: str) -> str:
    """With plain line ends and composed accents, and without invisible marks."""
    text = re.sub("[\ufeff\u200b\x1a]", "", text).rstrip("\0")
    if "\0" in text or text.startswith("PK\3\4"):
        raise UserError(f"{file} is not plain text. Save it as CSV in UTF-8.")
    return unicodedata.normalize("NFC", re.sub(r"\r+\n|\r", "\n", text))
