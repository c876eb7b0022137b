"""Decodes text files, whichever of the usual encodings they were saved in."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from typing import TextIO

import chardet

from tunegate.data.formats.sheet import MAX_RECORD_CHARACTERS, File, too_large
from tunegate.errors import InputError

_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF8,): "utf-8-sig",
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_OLD_EXCEL = b"\xd0\xcf\x11\xe0"  # which chardet does not know
_BLOCK = 2**20
_UTF8_BY_CHANCE = 5  # text in another encoding may form this many valid characters of UTF-8, and hardly more
# Western text has the odd accent. Whole words of high bytes are Cyrillic, Greek, Chinese or Japanese.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")


class Decoded:
    def __init__(self, file: File) -> None:
        self._file = file
        self.encoding = _encoding(file)

    def start(self, characters: int) -> str:
        """The first characters, or all of them for -1."""
        with self._open() as stream:
            return stream.read(characters)

    def pieces(self, characters: int) -> Iterator[str]:
        """The text in pieces of this size, for files whose lines may be of any length."""
        with self._open() as stream:
            yield from iter(lambda: stream.read(characters), "")

    def lines(self) -> Iterator[str]:
        with self._open() as stream:
            for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_RECORD_CHARACTERS:
                    raise too_large(self._file.name, number)
                yield line.lstrip("\ufeff")  # files that were joined keep their byte order marks

    @contextmanager
    def _open(self) -> Iterator[TextIO]:
        """Only LF, CR and CRLF end a line. Bytes that do not decode get their row dropped later."""
        try:
            with self._file.path.open(encoding=self.encoding, errors="surrogateescape") as stream:
                yield stream
        except UnicodeError as error:
            raise InputError(f"{self._file.name}: not valid {self.encoding} text. Save it as UTF-8.") from error


def _encoding(file: File) -> str:
    """The file's encoding. chardet is used only to recognise binary formats.

    Its guesses at an encoding would silently garble every row: one stray byte makes it overlook a byte order mark and
    take UTF-8 for Windows-1252, and it takes short Shift JIS text for Cyrillic.
    """
    with file.path.open("rb") as stream:
        head = stream.read(4096)
    if marked := next((name for marks, name in _BYTE_ORDER_MARKS.items() if head.startswith(marks)), None):
        return marked
    found = chardet.detect(head)
    if head.startswith(_OLD_EXCEL) or not (found["encoding"] or found["mime_type"] == "application/octet-stream"):
        raise InputError(f"{file.name}: this is not a text file. Give it the extension of its real format.")
    named = codecs.lookup(file.data.encoding).name if file.data.encoding else ""
    if named.endswith(("-le", "-be")) and 0 in head:
        return named
    if head.count(0) > len(head) / 10:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return _utf8_or_other(file, "" if named.startswith(("utf-16", "utf-32")) else named)


def _utf8_or_other(file: File, named: str) -> str:
    """Choose UTF-8, the named encoding or Windows-1252, by how much of the whole file is valid UTF-8.

    `data.encoding` holds for all sources, and one of them may be a UTF-8 file, as JSON nearly always is.
    """
    valid, invalid, is_western = 0, 0, True
    with file.path.open(encoding="utf-8", errors="surrogateescape") as stream:
        for block in filterfalse(str.isascii, iter(lambda: stream.read(_BLOCK), "")):
            invalid += re.subn("[\udc80-\udcff]", "", block)[1]
            valid += re.subn("[^\x00-\x7f\udc80-\udcff]", "", block)[1]
            is_western = is_western and not _NOT_WESTERN.search(block)
    if named and (not valid or valid < invalid or named.startswith("utf-8")):
        return named
    if named and valid <= _UTF8_BY_CHANCE:
        file.note(f"{file.name} was read as {named} (data.encoding), and might be UTF-8. If so, add a byte order mark.")
        return named
    if named:
        file.note(f"{file.name} was read as UTF-8, which it clearly is, and not as {named} (data.encoding).")
    if valid >= invalid:
        return "utf-8"
    if not is_western:
        raise InputError(
            f"{file.name}: the text is neither UTF-8 nor Windows-1252.\n"
            "Save it as UTF-8, or name its encoding, as in data.encoding: cp1251"
        )
    if valid:
        raise InputError(f"{file.name}: it mixes UTF-8 with another encoding. Save all of it as UTF-8.")
    file.note(f"{file.name} is not UTF-8, and was read as Windows-1252. If that is wrong, set data.encoding.")
    return "cp1252"
