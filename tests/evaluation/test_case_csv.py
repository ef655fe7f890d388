"""Reading evaluation cases from CSV files."""

import pytest

from splatwear import SplatwearError
from splatwear.evaluation.case_csv import read_case_csv


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("\ufeffUser , Model\r\n\r\na, b\r\n,\r\n", id="bom_crlf_and_empty_rows"),
        pytest.param('Swaps\nnote;model;user\n"x;y";b;a\n', id="title_and_semicolons"),
    ],
)
def test_read_case_csv_accepts_spreadsheet_dialects(tmp_path, text):
    path = tmp_path / "cases.csv"
    path.write_bytes(text.encode())
    assert [row.cells for row in read_case_csv(path, ("user", "model"))] == [{"user": "a", "model": "b"}]


def test_read_case_csv_rejects_unclosed_quote(tmp_path):
    path = tmp_path / "cases.csv"
    path.write_text('user,model,note\na,b,"two\nlines"\nc,d,"5 inch\ne,f,\n')
    with pytest.raises(SplatwearError, match="line 4: a quotation mark is never closed"):
        read_case_csv(path, ("user", "model"))


def test_resolve_path_accepts_file_name_with_leading_tilde(tmp_path):
    (tmp_path / "~old.avatar").touch()
    (tmp_path / "cases.csv").write_text("user\n~old.avatar")
    (row,) = read_case_csv(tmp_path / "cases.csv", ("user",))
    assert row.resolve_path("user") == tmp_path / "~old.avatar"
