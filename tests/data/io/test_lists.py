import pytest

from towers.data.io.images import is_image
from towers.data.io.lists import read_rows, read_table
from towers.data.io.text import decode_text
from towers.data.splits.folds import read_folds
from towers.errors import UserError

CLEAN = "a b/é.jpg,rosé\nc/2.JPG,tulip\n"
ROWS = [("a b/é.jpg", "rosé"), ("c/2.JPG", "tulip")]


def table(data):
    headings = {"image": ("path",), "label": ("label",)}
    return read_table(
        decode_text(data, "l.csv")[0], "l.csv", headings, lambda cells: any(map(is_image, cells))
    )


@pytest.mark.parametrize(
    "data",
    [
        *[CLEAN.encode(e) for e in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")],
        *[CLEAN.replace("\n", end).encode() for end in ("\r\n", "\r", "\n\n", ",,\n,,\n")],
        *[CLEAN.replace(",", mark).encode() for mark in (";", "\t", " ", "   ", " , ", "|")],
        '"a b/é.jpg","rosé"\n"c/2.JPG", "tulip"'.encode(),
        "\"a b/é.jpg\" rosé\n'c/2.JPG' tulip".encode(),
        f"My flowers; spring, 2024\n\nPath,Label\n{CLEAN}".encode(),
        f"Datei,Art\n{CLEAN}".encode(),
        f"sep=;\n{CLEAN.replace(',', ';')}".encode(),
    ],
)
def test_saved_forms_equal_the_clean_file(data):
    assert [row.cells for row in table(data).rows] == ROWS


@pytest.mark.parametrize(
    "text", ['"a,1.jpg","花, red"', "a,1.jpg;花, red", "a,1.jpg\t花, red", 'a,1.jpg "花, red"']
)
@pytest.mark.parametrize("encoding", ["utf-8", "gb2312"])
def test_commas_and_chinese_in_cells(text, encoding):
    assert read_rows(decode_text(text.encode(encoding), "l")[0], "l")[0].cells == (
        "a,1.jpg",
        "花, red",
    )


def test_the_header_names_the_columns_and_rows_keep_their_lines():
    result = table(b"Title\n\nlabel,note,path\nrose,,a.jpg\n\nlost\n")
    assert [(row.line, result.named(row)) for row in result.rows] == [
        (4, {"image": "a.jpg", "label": "rose"}),
        (6, {"label": "lost"}),
    ]


def test_an_open_quote_does_not_swallow_rows():
    with pytest.raises(UserError, match=r"l\.csv, line 2: a quote is not closed"):
        table(b'a.jpg,x\nb.jpg,"y\nc.jpg,z\n')


@pytest.mark.parametrize("data", [b"PK\3\4\0\0", b"a.jpg,ro\0se\n"])
def test_binary_files_are_not_read_as_text(data):
    with pytest.raises(UserError, match="Save it as CSV"):
        table(data)


@pytest.mark.parametrize(
    "text",
    [
        "p1,0\np2,1",
        "part;test_fold\np1;0\np2;1.0",
        "Folds\nfold,part\n0,p1\n1,p2",
        "p1 0\np2 1E+00",
    ],
)
def test_folds_files(tmp_path, text):
    (tmp_path / "f.csv").write_text(text)
    assert read_folds(tmp_path / "f.csv") == {"p1": 0, "p2": 1}


def test_every_bad_line_of_a_folds_file_is_listed(tmp_path):
    (tmp_path / "f.csv").write_text("p1,0\np2,one\np1,1\n")
    with pytest.raises(UserError, match=r"(?s)line 2: expected.*line 3: p1 is in fold 0"):
        read_folds(tmp_path / "f.csv")
