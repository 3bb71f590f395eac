"""Files as people save them give the same documents; what is ambiguous or broken gets a place and a cause."""

import bz2
import gzip
import io
import json
import lzma
import re
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from golf.data.build import jsonstream
from golf.data.build.documents import MAX_DOCUMENT_BYTES, Reader
from golf.data.build.inputs import find_inputs
from golf.errors import UserError

TEXTS = ["First line\n  second line", 'café "中" \u2028 😀', "last"]
DOCUMENTS = [text.encode() for text in TEXTS]


def lines(field="text", **others):
    return "".join(json.dumps({**others, field: text}, ensure_ascii=False) + "\n" for text in TEXTS)


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, row_group_size=2)
    return buffer.getvalue()


def read(path, content=None, format=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(Reader(**options).read(find_inputs([path], format, path.parent / "out")))


SAME = {
    "clean.jsonl": lines(),
    "UPPER.JSONL": lines(),
    "bom.jsonl": lines().encode("utf-8-sig"),
    "utf16.jsonl": lines().encode("utf-16"),
    "utf16-no-mark.jsonl": lines().encode("utf-16-be"),
    "utf32.jsonl": lines().encode("utf-32"),
    "crlf.jsonl": lines().replace("\n", "\r\n"),
    "cr.jsonl": lines().replace("\n", "\r"),
    "blank-lines.jsonl": "\n" + lines().replace("\n", "\n \n\n"),
    "no-final-newline.jsonl": lines().rstrip(),
    "joined-with-marks.jsonl": lines().replace("{", "\ufeff{"),
    "array.json": json.dumps([{"text": text} for text in TEXTS]),
    "pretty-array.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "pretty-records.jsonl": "\n".join(json.dumps({"text": text}, indent=2) for text in TEXTS),
    "capital.jsonl": lines("Text", url="u"),
    "usual-name.jsonl": lines("content", url="u"),
    "only-string.jsonl": lines("essay", doc_id="a", year=1),
    "a.jsonl.gz": gzip.compress(lines().encode()),
    "a.jsonl.xz": lzma.compress(lines().encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(lines().encode()),
    "unpacked-by-the-browser.jsonl.gz": lines(),
    "a.parquet": parquet(id=["1", "2", "3"], TEXT=TEXTS),
    "binary-column.parquet": parquet(text=DOCUMENTS),
    "a.parquet.gz": gzip.compress(parquet(text=TEXTS)),
}

BROKEN = {
    "syntax.jsonl": (lines() + '\n{"text": oops}\n' + lines(), "line 5: not valid JSON"),
    "cut.jsonl": (lines() + '{"text": "cut', "line 4: not valid JSON"),
    "cut-array.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: not valid JSON .*the file ends"),
    "latin1.jsonl": (b'{"text": "a"}\n{"text": "caf\xe9"}\n', "line 2: not valid Unicode after 'caf'"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}', "line 1: not valid Unicode"),
    "cut-utf16.jsonl": (lines().encode("utf-16")[:-1], "not valid utf-16"),
    "null.jsonl": (lines() + '{"text": null}', "line 4: the text is null"),
    "missing.jsonl": (lines() + '{"url": "u"}', "line 4: no field holds the text"),
    "missing-first.jsonl": ('{"title": "t"}\n' + lines(title="t"), 'line 2: .*in "text", but earlier in "title"'),
    "two.jsonl": (lines("question", answer="a"), "line 1: .*answer.*question.*--text-field"),
    "two-cases.jsonl": (lines(Text="a"), "line 1: .*--text-field"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', 'line 1: the field "text" appears twice'),
    "deep.jsonl": ('{"a":' * 100000, "line 1: .*nests too deeply"),
    "cut.jsonl.gz": (gzip.compress(lines().encode())[:-12], "damaged or cut short"),
    "cut.jsonl.xz": (lzma.compress(lines().encode())[:-30], "damaged or cut short"),
    "cut.parquet": (parquet(text=TEXTS)[:-9], "not a readable Parquet file"),
    "null.parquet": (parquet(text=["a", "b", None]), "row 3: the text is null"),
    "json.txt": (lines(), "line 1: looks like JSON.*--format"),
    "latin1.txt": (b"one\ntwo\ncaf\xe9\n", "line 3: not valid Unicode"),
    "image.png": (b"\x89PNG\x00\x00\x00" + bytes(range(1, 256)), "binary file"),
    "table.csv": ("text\na\n", "is a table"),
    "a.zip": (b"PK\x03\x04", "Unpack it"),
}


@pytest.mark.parametrize("name", SAME)
def test_every_way_of_saving_gives_the_same_documents(tmp_path, name):
    assert read(tmp_path / name, SAME[name]) == DOCUMENTS


@pytest.mark.parametrize("name", BROKEN)
def test_a_fault_names_the_file_the_place_and_the_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=f"{re.escape(name)}.*{message}"):
        read(tmp_path / name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["{}", "{}\n", "\n \n{}\n\n \n"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_text_file_is_one_document_without_its_outer_blank_lines(tmp_path, encoding, form, line_end):
    text = "  indented é\n\nlast "
    assert read(tmp_path / "a.txt", form.format(text).replace("\n", line_end).encode(encoding)) == [text.encode()]


def test_a_separator_cuts_a_text_file(tmp_path):
    assert read(tmp_path / "a.txt", "a\nb\n\n\nc\n", separator="\n\n") == [b"a\nb", b"c"]
    assert read(tmp_path / "a.txt", "a\n<end>\nb\n<end>\n", separator="<end>") == [b"a", b"b"]
    with pytest.raises(UserError, match="line 4"):
        read(tmp_path / "a.txt", b"a\n\nb\n\xff", separator="\n\n")


def test_options_settle_what_is_ambiguous(tmp_path):
    assert read(tmp_path / "a.jsonl", lines("Question", text="a"), text_field="question") == DOCUMENTS
    with pytest.raises(UserError, match='there is no field "answer"'):
        read(tmp_path / "a.jsonl", text_field="answer")
    assert read(tmp_path / "a.txt", lines(), format="json") == DOCUMENTS
    assert read(tmp_path / "a.txt", format="text") == [lines().rstrip().encode()]


def test_a_folder_is_read_in_name_order_without_hidden_files_or_the_output(tmp_path):
    for name in ("b.txt", "a/z.md", ".git/config", ".DS_Store", "out/old.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert list(Reader().read(find_inputs([tmp_path], None, tmp_path / "out"))) == [b"a/z.md", b"b.txt"]
    (tmp_path / "c.jsonl").write_text(lines())
    with pytest.raises(UserError, match="mixes records"):
        read(tmp_path)


@pytest.mark.parametrize(("name", "form"), [("a.txt", "%s"), ("a.jsonl", '{"text": "%s"}')])
def test_the_size_limit_is_exact(tmp_path, name, form):
    assert len(read(tmp_path / name, form % ("x" * MAX_DOCUMENT_BYTES))[0]) == MAX_DOCUMENT_BYTES
    for size in (MAX_DOCUMENT_BYTES + 1, 10 * MAX_DOCUMENT_BYTES):
        with pytest.raises(UserError, match=r"line 1: .*Split it"):
            read(tmp_path / name, form % ("x" * size))


RECORDS = st.lists(st.fixed_dictionaries({"text": st.text(), "x": st.none() | st.floats(allow_nan=False)}), max_size=4)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(RECORDS, st.integers(1, 30), st.booleans(), st.sampled_from([None, 1]))
def test_records_do_not_depend_on_where_blocks_end(records, block, as_array, indent):
    text = json.dumps(records, indent=indent) if as_array else "\n".join(json.dumps(r, indent=indent) for r in records)
    with mock.patch.object(jsonstream, "BLOCK_CHARACTERS", block):
        assert list(jsonstream.JsonRecords(io.StringIO(text), 10**6)) == records
        broken = jsonstream.JsonRecords(io.StringIO(text + "\n{oops}\n" + text), 10**6)
        with pytest.raises(jsonstream.BadInput):
            list(broken)
    assert broken.line == text.count("\n") + 2
