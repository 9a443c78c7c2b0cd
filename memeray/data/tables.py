"""CSV, TSV, JSON Lines and Parquet files, as rows of named values."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from memeray.data.files import Files
from memeray.data.rows import MAX_CHARACTERS
from memeray.errors import RowError, UserError

Entry = dict[str, Any]
Row = tuple[str, Entry | RowError]
"""Where a person finds it, and its values."""
HeaderScore = Callable[[list[str]], int]
"""How many of these cells are names of columns. 0 if they cannot be the header."""

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")

_SEPARATORS = ",;\t|"
_LINES_ABOVE_THE_HEADER = 20
_QUOTED = re.compile(r'"([^"]|"")*"')
_BAD_BYTE = re.compile("[\udc80-\udcff]")
NOT_UTF8 = "the text is not UTF-8; save the file as UTF-8"


def is_table(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def read_table(files: Files, name: str, header_score: HeaderScore) -> Iterator[Row]:
    if name.lower().endswith(".parquet"):
        return _parquet(files, name)
    return _separated(files, name, header_score) if name.lower().endswith("sv") else json_lines(files, name)


def parse_entry(content: bytes | str) -> Entry:
    try:
        entry = json.loads(content)
    except UnicodeDecodeError:
        raise RowError(NOT_UTF8) from None
    except (ValueError, RecursionError) as error:
        raise RowError(f"not valid JSON ({getattr(error, 'msg', 'too long or too deep')})") from None
    if not isinstance(entry, dict):
        raise RowError("not a JSON object")
    return entry


def text_lines(files: Files, name: str, keeps_bad_bytes: bool = False) -> Iterator[str]:
    # Bad bytes pass the decoder, which reads ahead, so that the message can name their own line.
    with io.TextIOWrapper(files.open(name), "utf-8-sig", errors="surrogateescape", newline="") as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_CHARACTERS:
                raise UserError(f"{name}, line {number} is longer than the limit of {MAX_CHARACTERS:,} characters.")
            if not keeps_bad_bytes and _BAD_BYTE.search(line):
                raise UserError(f"{name}, line {number}: {NOT_UTF8}.")
            yield line


def json_lines(files: Files, name: str) -> Iterator[Row]:
    for number, line in enumerate(text_lines(files, name, keeps_bad_bytes=True), start=1):
        # Files joined end to end keep their byte-order marks.
        line = line.strip().removeprefix("\ufeff")
        if number == 1 and line.startswith("["):
            raise UserError(f"{name} is one JSON array. Save it as JSON Lines, with one object on each line.")
        if _BAD_BYTE.search(line):
            yield f"{name}, line {number}", RowError(NOT_UTF8)
        elif line:
            try:
                yield f"{name}, line {number}", parse_entry(line)
            except RowError as error:
                yield f"{name}, line {number}", error


def _parquet(files: Files, name: str) -> Iterator[Row]:
    with files.open(name) as file:
        try:
            entries = (entry for batch in pq.ParquetFile(file).iter_batches(1024) for entry in batch.to_pylist())
            yield from ((f"{name}, row {number}", entry) for number, entry in enumerate(entries, start=1))
        except (pa.ArrowInvalid, OSError):
            raise UserError(f"{name} is not a whole Parquet file. Export it again.") from None


def _separated(files: Files, name: str, header_score: HeaderScore) -> Iterator[Row]:
    csv.field_size_limit(MAX_CHARACTERS)
    top = list(itertools.islice(text_lines(files, name), _LINES_ABOVE_THE_HEADER + 1))
    if not any(map(str.strip, top)):
        return
    above, separator, header = _find_header(top, name, header_score)
    # TSV often has no quoting, so that a caption's own quotes would join the lines between them into one row.
    is_by_line = separator == "\t" and all(
        line.count("\t") == top[above].count("\t") or not line.strip()
        for line in itertools.islice(text_lines(files, name), above, None)
    )
    rest = itertools.islice(text_lines(files, name), above + 1, None)
    reader = _reader(map(_with_quotes_closed, rest) if is_by_line else rest, separator)
    while True:
        origin = f"{name}, line {above + 2 + reader.line_num}"
        try:
            cells = _stripped(next(reader))
        except StopIteration:
            return
        except csv.Error as error:
            raise UserError(
                f"{origin}: a quoted cell does not end as it should ({error}). "
                'Put the whole cell in quotes, and write each quote inside it as "".'
            ) from None
        if any(cells[len(header) :]) or (any(cells) and len(cells) < len(header)):
            counts = f"it has {len(cells)} cells, and the header {len(header)}"
            yield origin, RowError(f"{counts}; text that holds a {separator!r} or a line break needs quotes")
        elif any(cells) and cells[: len(header)] != header:
            yield origin, {column: cell for column, cell in zip(header, cells, strict=False) if column}


def _find_header(top: list[str], name: str, score: HeaderScore) -> tuple[int, str, list[str]]:
    """The lines above it, the separator and its cells: whichever reading gives the most known names."""
    readings = {
        (above, separator): _stripped(next(_reader([line], separator, strict=False)))
        for above, line in enumerate(top)
        for separator in _SEPARATORS
    }
    (above, separator), header = max(readings.items(), key=lambda reading: score(reading[1]))
    # One known word is too little to pass over an earlier line that is as wide.
    widest_above = max((sum(map(bool, readings[line, separator])) for line in range(above)), default=0)
    if not score(header) or (score(header) == 1 and widest_above >= max(2, sum(map(bool, header)))):
        raise UserError(
            f"{name} has no header with a column of text or of pictures. It starts with {top[0].strip()[:100]!r}. "
            "Name them with data.text_column and data.image_column."
        )
    if twice := [own for own in header if own and header.count(own) > 1]:
        raise UserError(f"{name}, line {above + 1} has two columns named {twice[0]!r}. Rename one.")
    while not header[-1]:
        header.pop()
    return above, separator, header


def _reader(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _with_quotes_closed(line: str) -> str:
    """A line of a TSV whose cells hold no tab and no line break."""
    cells = line.rstrip("\r\n").split("\t")
    return "\t".join(cell if _QUOTED.fullmatch(cell) else '"' + cell.replace('"', '""') + '"' for cell in cells)


def _stripped(cells: list[str]) -> list[str]:
    return [cell.removeprefix("\ufeff").strip() for cell in cells]
