"""Read evaluation cases from a CSV file, in any of the dialects that spreadsheets write."""

import csv
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from splatwear.utils.errors import SplatwearError, wrap_read_errors
from splatwear.utils.files import check_file_exists, read_text


class CsvRow(NamedTuple):
    """One data row of a case file.

    Args:
        source: The CSV file.
        line: The one-based number of the line on which the row ends.
        cells: The non-empty cells, by column name.
    """

    source: Path
    line: int
    cells: dict[str, str]

    def resolve_path(self, column: str) -> Path:
        """Return the path in `column`, which must exist. A relative path starts at the CSV file's directory."""
        cell = self.cells[column].replace("\\", "/")
        path = self.source.parent / os.path.expanduser(cell)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if not path.exists():
            raise SplatwearError(f"{self.source}, line {self.line}: {path} does not exist. Fix the {column} column.")
        return path


def read_case_csv(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[CsvRow]:
    """Return the non-empty rows below the header, which is the first line that contains all `required` columns.

    Args:
        path: A UTF-8 file with commas, semicolons or tabs as delimiters.
        required: Lowercase names of the columns that every row must fill. The header may use any letter case.
        optional: Lowercase names of further columns to read. All other columns are ignored.
    """
    check_file_exists(path)
    for delimiter in ",;\t":
        with wrap_read_errors(path):
            # The appended blank line is parsed as an empty record, unless an unclosed quote absorbs it into a cell.
            reader = csv.reader(io.StringIO(read_text(path) + "\n\n"), delimiter=delimiter, skipinitialspace=True)
            records = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        for index, (_, cells) in enumerate(records):
            header = [cell.casefold() for cell in cells]
            if not set(required) <= set(header):
                continue
            _, last_cells = records[-1]
            if last_cells:
                line = records[-2][0] + 1 if len(records) > 1 else 1
                raise SplatwearError(f"{path}, line {line}: a quotation mark is never closed. Close or remove it.")
            return _parse_rows(path, header, records[index + 1 :], required, optional)
    raise SplatwearError(f"{path} has no header with the columns {', '.join(required)}. Save it as UTF-8 CSV.")


def _parse_rows(
    path: Path,
    header: list[str],
    records: list[tuple[int, list[str]]],
    required: Sequence[str],
    optional: Sequence[str],
) -> list[CsvRow]:
    """Validate `records`, which are pairs of a line number and its cells, and name their cells after `header`."""
    columns = (*required, *optional)
    if duplicates := [name for name in columns if header.count(name) > 1]:
        raise SplatwearError(f"{path} has two columns named {duplicates[0]}. Remove one.")
    rows = []
    for line, cells in records:
        if any(cells):
            cell_by_column = {name: cell for name, cell in zip(header, cells, strict=False) if cell and name in columns}
            if missing := [name for name in required if name not in cell_by_column]:
                raise SplatwearError(f"{path}, line {line}: the {missing[0]} column is empty. Fill it in.")
            rows.append(CsvRow(path, line, cell_by_column))
    if not rows:
        raise SplatwearError(f"{path} has no rows below its header. Add one.")
    return rows
