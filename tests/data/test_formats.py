import csv
import gzip
import io
import json
import zipfile
from datetime import date, datetime
from unittest.mock import Mock

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from projects import exchange

from tunegate import InputError
from tunegate.data.formats import workbook
from tunegate.data.formats.text import Decoded
from tunegate.errors import TransientError
from tunegate.serving.row_files import read_rows
from tunegate.store import tables

AWKWARD = [
    "NA",
    "None",
    "null",
    "007",
    "1.10",
    "1e5",
    "2024-01-02",
    "TRUE",
    'say "hi", ok; bye',
    "two\nlines",
    "café €",
]
ROWS = [{"prompt": f"what is {text}?", "completion": text} for text in AWKWARD] + tiny.pairs(20)


def as_csv(rows=ROWS, **options):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), **{"lineterminator": "\n"} | options)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def as_jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_xlsx(*grids, formats=None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for grid in grids:
        sheet = book.create_sheet()
        for row in grid:
            sheet.append(row)
    for cell, code in (formats or {}).items():
        sheet[cell].number_format = code
    out = io.BytesIO()
    book.save(out)
    return out.getvalue()


def as_columnar(write, table):
    out = io.BytesIO()
    write(table, out)
    return out.getvalue()


def arrow_file(table, out):
    with pa.ipc.new_file(out, table.schema) as writer:
        writer.write_table(table)


GRID = [["prompt", "completion"], *(list(row.values()) for row in ROWS)]
SAVINGS = {
    "plain.csv": as_csv(),
    "bom.csv": as_csv().encode("utf-8-sig"),
    "utf16.csv": as_csv().encode("utf-16"),
    "utf16-unmarked.csv": as_csv().encode("utf-16-le"),
    "windows.csv": as_csv().replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": as_csv().replace("\n", "\r"),
    "semicolons.csv": as_csv(delimiter=";"),
    "hint.csv": "sep=|\n" + as_csv(delimiter="|"),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "titled.csv": "Support export, week 12\n,\n\n" + as_csv(),
    "blank-rows.csv": as_csv().replace("\nwhat", "\n\n,\nwhat") + "\n\n",
    "reordered.csv": as_csv([dict(reversed(row.items())) for row in reversed(ROWS)]),
    "extra-columns.csv": as_csv([{"": at, **row, "id": at} for at, row in enumerate(ROWS)]),
    "HEADINGS.CSV": as_csv().replace("prompt,completion", " Question ,ANSWER"),
    "no-final-newline.csv": as_csv().rstrip(),
    "tabs.tsv": as_csv(delimiter="\t"),
    "packed.csv.gz": gzip.compress(as_csv().encode()),
    "plain.jsonl": as_jsonl(),
    "windows.jsonl": as_jsonl().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": as_jsonl().encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(as_jsonl().encode()),
    "lines.json": as_jsonl(),
    "list.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "list.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.xlsx": as_xlsx(GRID),
    "titled.xlsx": as_xlsx([["About"], ["made on Monday"]], [["Week 12"], [], *GRID[:5], [], *GRID[5:]]),
    "two-sheets.xlsx": as_xlsx(GRID[:9], GRID[:1] + GRID[9:]),
    "plain.parquet": as_columnar(pq.write_table, pa.Table.from_pylist(ROWS)),
    "plain.arrow": as_columnar(arrow_file, pa.Table.from_pylist(ROWS)),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_every_way_of_saving_the_rows_reads_as_typed_and_has_one_fingerprint(project, name):
    project.write(name, SAVINGS[name])
    assert sorted(map(exchange, project.records(name)), key=str) == sorted(ROWS, key=str)
    found = project.ingest(name)
    assert found.account.rows.read == len(ROWS)
    assert found.fingerprint == project.ingest(project.write("clean.jsonl", ROWS)).fingerprint


def test_one_changed_character_changes_the_fingerprint(project):
    changed = project.ingest(project.write("b.csv", as_csv().replace(",1.10", ",1.1")))
    assert changed.fingerprint != project.ingest(project.write("a.csv", as_csv())).fingerprint


@pytest.mark.parametrize("save", [as_csv, as_jsonl])
def test_unicode_line_separators_do_not_split_a_record(project, save):
    rows = [{"prompt": "a\u2028b\u2029c\x85d\x0ce", "completion": "f"}, *ROWS]
    name = project.write("rows.csv" if save is as_csv else "rows.jsonl", save(rows))
    assert list(map(exchange, project.records(name))) == rows


@pytest.mark.parametrize("typed", ["1.10", "1e5", "0", "false", '{"price": 1.50, "note": null}'])
def test_a_json_value_that_is_not_a_string_keeps_its_spelling(project, typed):
    name = project.write("rows.jsonl", f'{{"prompt": "q", "completion": {typed}}}\n' + as_jsonl())
    assert exchange(project.records(name)[0])["completion"] == typed


@pytest.mark.parametrize(
    ("value", "code", "seen"),
    [
        (7, "000", "007"),
        (1.1, "0.00", "1.10"),
        (0.1 + 0.2, "General", "0.3"),
        (0.125, "0%", "13%"),
        (-1234.5, '"$"#,##0.00', "-$1,234.50"),
        (-5, "0_);[Red](0)", "(5)"),
        (True, "General", "TRUE"),
        (date(2024, 1, 2), "dd/mm/yyyy", "02/01/2024"),
        (date(2024, 1, 2), "mm-dd-yy", "2024-01-02"),
        (datetime(2024, 1, 2, 15, 4), "d mmm yy h:mm AM/PM", "2 Jan 24 3:04 PM"),
    ],
)
def test_a_spreadsheet_cell_reads_as_it_is_shown(project, value, code, seen):
    name = project.write("rows.xlsx", as_xlsx([GRID[0], ["q", value], *GRID[1:]], formats={"B2": code}))
    assert exchange(project.records(name)[0])["completion"] == seen


def test_an_unreadable_cell_drops_its_row_only_if_its_column_is_read(project):
    grid = [[*GRID[0], "score"], ["q", "#N/A"], ["r", 0.5], ["s", "fine", "#REF!"], *GRID[1:]]
    found = project.ingest(project.write("rows.xlsx", as_xlsx(grid, formats={"B3": "# ?/?"})))
    assert [(drop.line, drop.detail[:19]) for drop in found.account.faults()] == [
        (2, "cell B2 shows the e"),
        (3, "cell B3 has the num"),
    ]


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(project):
    lines = ["prompt\tcompletion", '"Hi" she said\t"yes"', *("\t".join(row.values()) for row in tiny.pairs(20))]
    record = project.records(project.write("rows.tsv", "\n".join(lines)))[0]
    assert exchange(record) == {"prompt": '"Hi" she said', "completion": '"yes"'}


def test_another_code_page_is_refused_until_it_is_named(project):
    name = project.write("rows.csv", as_csv([{"prompt": "привет", "completion": "да"}, *ROWS[-20:]]).encode("cp1251"))
    with pytest.raises(InputError, match=r"data\.encoding"):
        project.ingest(name)
    assert exchange(project.records(name, data__encoding="cp1251")[0])["prompt"] == "привет"


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("iso2022_jp", "こんにちは"),
        ("iso2022_kr", "안녕하세요"),
        ("utf-7", "привет"),
        ("gbk", "目录"),
        ("utf-32-le", "привет"),
        ("utf-16-be", "你好" * 200),
    ],
    ids=lambda value: value[:10],
)
def test_a_named_encoding_holds_although_the_bytes_could_be_another(project, encoding, text):
    rows = [{"prompt": text, "completion": "yes"}, *ROWS[-20:]]
    name = project.write("rows.csv", as_csv(rows).encode(encoding))
    assert list(map(exchange, project.records(name, data__encoding=encoding))) == rows


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le"])
def test_a_file_that_is_clearly_utf8_stays_so_beside_one_in_the_named_encoding(project, encoding):
    rows = [{"prompt": f"привет {n}", "completion": "да"} for n in range(20)]
    project.write("mixed/old.csv", as_csv(rows[:10]).encode(encoding))
    project.write("mixed/rest.jsonl", rows[10:])
    assert list(map(exchange, project.records("mixed", data__encoding=encoding))) == rows


def test_a_stray_byte_in_utf8_costs_its_row_and_garbles_no_other(project):
    name = project.write("rows.csv", as_csv().encode() + b"caf\xe9,x\n")
    assert project.ingest(name).account.rows.dropped == {"malformed": 1}
    assert {"prompt": "what is café €?", "completion": "café €"} in map(exchange, project.records(name))


def test_a_saved_dataset_gives_its_training_split_with_class_names(project):
    rows = datasets.Dataset.from_list(tiny.pairs(30)).class_encode_column("completion")
    datasets.DatasetDict(train=rows.select(range(22)), test=rows.select(range(22, 30))).save_to_disk(
        project.root / "saved"
    )
    assert list(map(exchange, project.records("saved"))) == tiny.pairs(30)[:22]


def test_plain_text_is_read_by_paragraph(project):
    paragraphs = [f"  Paragraph {n}\nhas two lines." for n in range(20)]
    name = project.write("book.txt", "\n" + "\n \n\n".join(paragraphs))
    assert project.records(name) == [{"text": paragraph} for paragraph in paragraphs]


def test_markdown_is_read_by_section(project):
    sections = [f"# Part {n}\n\n## Use\n\nText.\n\n```sh\n# a comment\n\nls\n```" for n in range(20)]
    assert project.records(project.write("manual.md", "\n\n".join(sections))) == [{"text": text} for text in sections]


def test_in_a_single_column_a_comma_is_text(project):
    texts = ["blocked, again", "dark; cold", 'a "lamp"', "two\nlines, quoted", *(f"room {n}" for n in range(30))]
    csv.writer(file := io.StringIO(), delimiter=";").writerows([each] for each in ["text", *texts])
    assert project.records(project.write("one.csv", file.getvalue())) == [{"text": text} for text in texts]


def test_broken_rows_are_listed_with_their_lines(project):
    text = as_csv(tiny.pairs(80)).replace("\n", '\n"two\nlines",ok\na,b,c\nalone\nq,\nprompt,completion\n', 1)
    found = project.ingest(project.write("rows.csv", text))
    assert list(map(str, found.account.faults())) == [
        "rows.csv:4: has 3 fields where the header has 2",
        "rows.csv:5: has 1 fields where the header has 2",
        "rows.csv:6: the answer is empty",
        "rows.csv:7: repeats the header",
    ]
    assert [json.loads(line)["line"] for line in project.home.dropped.read_text().splitlines()] == [4, 5, 6, 7]


def test_every_line_that_a_stray_quote_swallows_is_counted(project):
    text = as_csv(tiny.pairs(80)).replace("\n", '\n"open,a\nb,c\nd "e" f,g\n', 1)
    assert project.ingest(project.write("rows.csv", text)).account.rows.dropped == {"malformed": 3}


def test_broken_json_lines_are_dropped_one_by_one(project):
    twice = '{"prompt": "a", "completion": "b", "completion": "c"}'
    broken = "\n".join(['{"prompt": oops}', "42", twice, r'{"prompt": "\ud800", "completion": "b"}', ""])
    found = project.ingest(project.write("rows.jsonl", broken + as_jsonl(tiny.pairs(80))))
    assert [(drop.line, drop.reason) for drop in found.account.faults()] == [(n, "malformed") for n in (1, 2, 3, 4)]


CUT_SHORT = {
    "in-a-quote.csv": as_csv() + 'q,"half an ans',
    "in-a-row.csv": as_csv() + "half a pro",
    "lines.jsonl": as_jsonl()[:-8],
    "list.json": json.dumps(ROWS, indent=1)[:-2],
    "rows.csv.gz": SAVINGS["packed.csv.gz"][:-20],
    "rows.parquet": SAVINGS["plain.parquet"][:-20],
    "rows.xlsx": SAVINGS["plain.xlsx"][:-200],
}


@pytest.mark.parametrize("name", CUT_SHORT)
def test_a_truncated_export_is_refused(project, name):
    with pytest.raises(InputError, match=f"^{name}: .*(cut short|not a whole)"):
        project.ingest(project.write(name, CUT_SHORT[name]))


def repeated(count):
    """One text of 30 MB, many times."""
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), ["a" * 30_000_000])


def as_parquet(column, **options):
    pq.write_table(pa.table({"text": column}), file := io.BytesIO(), compression="zstd", **options)
    return file.getvalue()


def as_arrow(column):
    table, file = pa.table({"text": column}), io.BytesIO()
    with pa.ipc.new_file(file, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
        writer.write_table(table)
    return file.getvalue()


def workbook_with(more_rows):
    book, saved, edited = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [["prompt", "completion"], *(list(each.values()) for each in tiny.pairs(40))]:
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(edited, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</sheetData>", more_rows + b"</sheetData>"))
    return edited.getvalue()


def test_a_workbooks_far_cells_are_not_read_and_its_far_rows_are(project, monkeypatch):
    cells = '<c r="A{0}" t="str"><v>far</v></c><c r="B{0}" t="str"><v>fruit</v></c><c r="XFD{0}"/>'
    content = workbook_with(f'<row r="90000">{cells.format(90000)}</row>'.encode())
    monkeypatch.setattr(workbook, "shown", shown := Mock(wraps=workbook.shown))
    table = tables.read(project.ingest(project.write("far.xlsx", content)).table)
    assert (len(table), table["line"][-1].as_py(), shown.call_count < 200) == (41, 90000, True)


OVER_THE_LIMIT = {
    "long.jsonl": (lambda: as_jsonl([{"prompt": "x" * 2**20, "completion": "y"}]), "more than 1,048,576 characters"),
    "long.csv": (lambda: as_csv([{"prompt": "x\n" * 2**20, "completion": "y"}]), "more than 1,048,576 characters"),
    "long.json": (lambda: json.dumps([{"text": "x" * 2**20}]), "more than 1,048,576 characters"),
    "long.txt": (lambda: "x\n" * 2**20, "more than 1,048,576 characters"),
    "deep.jsonl": (lambda: '{"text": ' + "[" * 70 + "]" * 70 + "}\n", "nested more than 64 deep"),
    "deeper.json": (lambda: '[{"text": ' + "[" * 100_000, "nested more than 64 deep"),
    "deep.csv": (lambda: "messages\n" + "[" * 100_000 + "\n", "nested more than 64 deep"),
    "bomb.jsonl.gz": (lambda: gzip.compress(b" " * 2**20) * 1000, None),
    "ones.jsonl.gz": (lambda: gzip.compress(b"1\n" * 30_000_000, 1), "lines and values, which is the limit"),
    "alike.csv.gz": (lambda: gzip.compress(b"prompt,completion\n" + b"a,b\n" * 10**5), "more than 50,000 rows"),
    "ones.jsonl": (lambda: "1\n" * 10**6, "50,001 of its first 50,001 rows are unusable"),
    "dictionary.parquet": (lambda: as_parquet(repeated(300), store_schema=False), None),
    "lists.parquet": (lambda: as_parquet(pa.ListArray.from_arrays([0, 300], repeated(300)), store_schema=False), None),
    "nulls.parquet": (lambda: as_parquet(pa.ListArray.from_arrays([0, 10**7], pa.nulls(10**7, pa.int8()))), None),
    "dictionary.arrow": (lambda: as_arrow(repeated(300)), None),
    "zeros.arrow": (lambda: as_arrow(pa.array([bytes(2**27)])), None),
    "far.xlsx": (lambda: workbook_with(b'<row r="2000000000"><c r="A2000000000"><v>1</v></c></row>'), "beyond Excel"),
}


@pytest.mark.parametrize("name", OVER_THE_LIMIT)
def test_input_over_a_stated_limit_is_refused(project, name):
    content, message = OVER_THE_LIMIT[name]
    with pytest.raises(InputError, match=message or "unpacks to more than 200 times its size"):
        project.ingest(project.write(name, content()))
    assert not list(project.home.tables.glob(".partial*"))


def test_a_last_line_that_is_no_record_is_dropped_and_not_taken_for_a_cut(project):
    lines = "".join(json.dumps(row) + "\n" for row in tiny.pairs(30))
    assert project.ingest(project.write("rows.jsonl", lines + "```")).account.rows.dropped == {"malformed": 1}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_with_colour_codes_is_no_binary_file(project, encoding):
    rows = [{"prompt": f"\x1b[31m{n}\x1b[0m \x07é", "completion": "error"} for n in range(30)]
    assert list(map(exchange, project.records(project.write("log.csv", as_csv(rows).encode(encoding))))) == rows


@pytest.mark.parametrize("start", [b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"%PDF-1.7"])
def test_a_binary_file_under_the_name_of_a_text_file_is_refused(project, start):
    with pytest.raises(InputError, match="this is not a text file"):
        project.records(project.write("rows.csv", start + bytes(range(256))))


def test_a_byte_order_mark_holds_despite_stray_bytes(project):
    content = as_csv(tiny.pairs(40)).encode("utf-8-sig") + b"caf\xe9 \xe9,x\n"
    assert list(map(exchange, project.records(project.write("rows.csv", content)))) == tiny.pairs(40)


@pytest.mark.parametrize("count", [600, 6000], ids=["small", "cached"])
@pytest.mark.parametrize("is_restored", [False, True], ids=["cut", "written again"])
def test_a_file_that_is_rewritten_while_it_is_read_is_refused_and_not_cached(project, monkeypatch, count, is_restored):
    whole = as_jsonl([{"prompt": f"{n} {'word ' * 12}", "completion": "fruit"} for n in range(count)])
    path, lines = project.root / project.write("rows.jsonl", whole), Decoded.lines

    def during_an_export(text):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[: count // 3]))
        yield from lines(text)
        if is_restored:
            project.write("rows.jsonl", whole)

    with monkeypatch.context() as patched:
        patched.setattr(Decoded, "lines", during_an_export)
        with pytest.raises(TransientError, match=r"rows\.jsonl has changed while it was being read"):
            project.ingest("rows.jsonl")
    assert project.ingest(project.write("rows.jsonl", whole)).account.rows.kept == count


def test_a_parquet_file_with_padded_ids_and_a_repeated_system_prompt_is_read(project):
    rows = [row | {"system": "Be brief. " * 4000, "input_ids": [0] * 1024} for row in tiny.pairs(2000)]
    pq.write_table(pa.Table.from_pylist(rows), project.root / "padded.parquet", compression="zstd")
    assert sum(1 for _ in read_rows(project.root / "padded.parquet", project.pipeline().data, project.root)) == 2000
