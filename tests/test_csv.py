"""CSV and TSV as people save them."""

import gzip
from datetime import UTC, date, datetime

import pytest
from support.readers import count, ids, letters, rows, types

CLEAN = "id,name,zip,total,day,paid\n1,Zoë,02134,1234.5,2024-02-01,true\n2,Bo,90210,,2024-02-13,false\n"
ROWS = [
    {"id": 1, "name": "Zoë", "zip": "02134", "total": 1234.5, "day": date(2024, 2, 1), "paid": True},
    {"id": 2, "name": "Bo", "zip": "90210", "total": None, "day": date(2024, 2, 13), "paid": False},
]
GERMAN = CLEAN.replace(",", ";").replace("1234.5", "1.234,50")


def dated(first, second, text=CLEAN):
    return text.replace("2024-02-01", first).replace("2024-02-13", second)


SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "German": dated("01.02.2024", "13.02.2024", GERMAN),
    "stated delimiter": "sep=;\r\n" + GERMAN,
    "byte order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,,,\n\n"),
    "title": "Orders, by day\n\n" + CLEAN,
    "title as wide as the header": "Orders, by day, by name, by zip, by total, paid\n\n" + CLEAN,
    "padded title": "Orders,,,,,\nMade on,2024-03-01,,,,\n,,,,,\n" + CLEAN,
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "spaces after delimiters": CLEAN.replace(",", ", "),
    "thousands": CLEAN.replace("1234.5", '"1,234.50"'),
    "American dates": dated("2/1/2024", "2/13/2024"),
    "named months": dated("1 Feb 2024", '"Feb 13, 2024"'),
    "capital truths": CLEAN.replace("true", "TRUE").replace("false", "False"),
    **{f"nothing as {word}": CLEAN.replace(",,", f",{word},") for word in ["NULL", "NA", "#N/A", "\\N", "-", " "]},
}


@pytest.fixture
def land(alluvium, table):
    def land(text, *options, code=0):
        path = alluvium.folder / f"input-{len(alluvium.started)}.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return alluvium.ingest(path, table, *options, code=code)

    return land


def column(table, name):
    return [row[name] for row in rows(table)]


@pytest.mark.parametrize("form", SAVED)
def test_every_form_gives_the_clean_files_table(land, table, form):
    land(SAVED[form])
    assert (rows(table), letters(table)) == (ROWS, [])


def test_a_pipe_and_a_keyed_table_take_it_too(alluvium, table):
    for text in [CLEAN.replace("Bo", "Old"), GERMAN]:
        alluvium.ingest("-", table, "--format", "csv", "--key", "id", stdin=text.encode())
    assert [{name: row[name] for name in ROWS[0]} for row in rows(table)] == ROWS


def test_quotes_hold_delimiters_quotes_and_line_breaks(land, table):
    land('id,text\r\n1,"a,b"\r\n2,"say ""hi"""\r\n3,"one\r\n\r\n4,two"\r\n5,6" nail\r\n6,NA\r\n7," a "\r\n')
    assert column(table, "text") == ["a,b", 'say "hi"', "one\r\n\r\n4,two", '6" nail', "NA", " a "]


def test_quoted_line_breaks_survive_the_ends_of_chunks(land, table):
    text = "line\n" * 200
    land("id,text\n" + "".join(f'{number},"{text}"\n' for number in range(3000)))
    assert (ids(table), set(column(table, "text"))) == (list(range(3000)), {text})


def test_a_broken_row_is_a_dead_letter_with_its_line(land, table):
    land('id,a,b\n1,x,y\n2,x,y,z\n3,"open,y\n4,x,y\n5,x,"y"\n')
    assert (ids(table), [letter["position"] for letter in letters(table)]) == ([1, 4, 5], ["3", "4"])


def test_a_row_of_values_is_never_taken_for_a_title(land, table):
    land("id,name\n1,Ann,x\n2,Bo,y\n3,Cy,z\n", code=1)
    assert count(table) == 0


def test_rows_that_leave_out_their_last_cells_never_hide_the_header(land, table):
    land("name,city,note\nAnn,Oslo\nBo,Rome\nCy,Bern,new\n")
    assert list(types(table)) == ["name", "city", "note"] and count(table) + len(letters(table)) == 3


def test_a_header_with_few_names_is_still_the_header(land, table):
    land("name,city,,,\nAnn,Oslo,a,b,c\nBo,Rome,d,e,f\n")
    assert column(table, "name") == ["Ann", "Bo"]


@pytest.mark.parametrize(
    ("text", "option", "value", "expected"),
    [
        (b"id,v\n1,01/02/2024\n", "--date-order", "dmy", date(2024, 2, 1)),
        (b"id\tv\n1\t1,234\n", "--decimal-mark", "point", 1234),
        (b"id;v\n1;1.234\n", "--decimal-mark", "comma", 1234),
        (b"v;a,b\nx;y,z\n", "--delimiter", ";", "x"),
        ("id,v\n1,Zoë\n".encode("cp1252"), "--encoding", "windows-1252", "Zoë"),
        ("id,v\n1,Zoë\n".encode("utf-16le"), "--encoding", "utf-16le", "Zoë"),
    ],
)
def test_what_is_ambiguous_names_its_option(land, table, text, option, value, expected):
    assert option in land(text, code=1)["log"]
    assert count(table) == 0
    land(text, option, value)
    assert column(table, "v") == [expected]


def test_a_file_without_a_header_is_refused(land):
    assert "no header" in land("1,Ann\n2,Bo\n", code=1)["log"]


def test_a_late_cell_that_is_not_utf_8_is_redriven_with_its_encoding(alluvium, land, table):
    land(("id,v\n" + "".join(f"{number},{'x' * 300}\n" for number in range(1000)) + "1000,Zoë\n").encode("cp1252"))
    assert ["--encoding" in letter["error"] for letter in letters(table)] == [True]
    alluvium.run("redrive", table, "--encoding", "windows-1252")
    assert rows(table)[-1] == {"id": 1000, "v": "Zoë"}


def test_later_files_follow_the_tables_columns(land, table):
    land("id,zip,n,at\n1,02134,5,2024-02-01 10:00:00\n")
    land("n,new,zip,id,at\n2.5,x,1.10,2,2024-02-01T11:00:00+01:00\n")
    land("id,n\n3,many\n4,007\n")
    assert (column(table, "zip"), column(table, "n")) == (["02134", "1.10", None, None], [5, 2.5, None, None])
    assert column(table, "at")[:2] == [datetime(2024, 2, 1, 10, tzinfo=UTC)] * 2
    assert ["many" in rows(table)[2]["_rescued_data"], "007" in rows(table)[3]["_rescued_data"]] == [True, True]


def test_text_stays_as_it_was_written(land, table):
    land("id,phone,long,version,mixed\n1,+4912,12345678901234567890123,1.10,1e5\n2,+4913,2,1.2.3,abc\n")
    first = rows(table)[0]
    assert [str(first[name]) for name in list(first)[1:]] == ["+4912", "12345678901234567890123", "1.10", "1e5"]


def test_an_address_is_no_number(land, table):
    land("id,ip,v\n1,192.168.100.200,1.500\n")
    assert rows(table) == [{"id": 1, "ip": "192.168.100.200", "v": 1.5}]


def test_numbers_are_read_as_accounts_and_pandas_write_them(land, table):
    land('id,v\n1,"(1,234.50)"\n2,7.25-\n3,-inf\n4,1e-3\n')
    assert column(table, "v") == [-1234.5, -7.25, float("-inf"), 0.001]


def test_a_column_holds_times_only_if_most_of_its_cells_do(land, table):
    land("id,at,note\n1,2024-02-01,2024-02-01T10:00:00Z\n2,2024-02-01 10:00,soon\n3,2024-02-02,later\n")
    assert types(table) == {"id": "long", "at": "timestamp", "note": "string"}


def test_a_keyed_table_keeps_a_text_columns_cells_as_written(land, table):
    land("id;v\n1;word\n", "--key", "id")
    for number, cell in enumerate(["1,50", "TRUE", "13.02.2024", "NA"], 2):
        land(f"id;v\n{number};{cell}\n", "--key", "id")
    assert column(table, "v") == ["word", "1,50", "TRUE", "13.02.2024", "NA"]


def test_declared_types_and_rules_apply(land, table):
    land(CLEAN, "--schema", "id string, total decimal(8,2)", "--drop", "name", "--where", "paid")
    [row] = rows(table)
    assert (row["id"], str(row["total"]), "name" in row) == ("1", "1234.50", False)


def test_a_broken_rows_dead_letter_keeps_no_dropped_value(land, table):
    land("id,card,v\n1,4111x,a\n2,4222x,b,extra\n3,4333x,c\n", "--drop", "card")
    assert ids(table) == [1, 3]
    assert ["4222x" in repr(letter) for letter in letters(table)] == [False]


def test_names_that_are_empty_or_repeated_get_numbers(land, table):
    land(",id,ID,a b\n0,1,2,3\n")
    assert [list(row.values()) for row in rows(table)] == [[0, 1, 2, 3]]


def test_a_file_that_grows_is_resumed_under_its_header(alluvium, tmp_path, table):
    path = tmp_path / "log.csv"
    for text in ["id;v\n", "id;v\n1;1,5\n", "id;v\n1;1,5\n2;2,5\nid;v\n3;3\n"]:
        path.write_text(text)
        alluvium.ingest(path, table)
    assert rows(table) == [{"id": 1, "v": 1.5}, {"id": 2, "v": 2.5}, {"id": 3, "v": 3}]
