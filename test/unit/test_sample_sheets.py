"""Sample sheets as people save them, and the braces of a command."""

import csv
import functools
import io
import random
import resource

import pytest
from support.commands import cli

from pulsar_like import ConfigurationError, JobSpec
from pulsar_like.inputs import from_lines, from_table

ROWS = [["007", "a b.fq", "café, noir"], ["SEPT2", "1e5", 'say "hi"; $(HOME) {sample}']]
PLAIN = 'sample,fastq,note\n007,a b.fq,"café, noir"\nSEPT2,1e5,"say ""hi""; $(HOME) {sample}"\n'
HEADER, FIRST, SECOND = PLAIN.splitlines(keepends=True)
ECHO = ["echo", "{sample}", "{fastq}", "{note}"]


@pytest.fixture
def read(tmp_path):
    def read(text, template=ECHO, key="sample", **options):
        (tmp_path / "sheet").write_bytes(text if isinstance(text, bytes) else text.encode())
        return from_table(tmp_path / "sheet", template, key=key, source="sheet", **options)

    return read


def saved(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


FORMS = {
    "plain": PLAIN,
    **{f"delimiter {d!r}": saved([HEADER.strip().split(","), *ROWS], delimiter=d) for d in ";\t|"},
    **{encoding: PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le")},
    "old Mac": PLAIN.replace("\n", "\r"),
    "no last line end": PLAIN.rstrip(),
    "empty rows": f"\n,,\n{HEADER}\n{FIRST} , ,\n{SECOND},,\n\n",
    "title": f"Run 12\n{PLAIN}",
    "padded title": f"Run 12,,\n,,\n{PLAIN}",
    "title with other delimiters": f"Samples; run 12, lane 3, March, 2024\n{PLAIN}",
    "title with quotes": f'"Big" run\n{PLAIN}',
    "title that is a column's name": f"Sample\n{PLAIN}",
    "sections": f"[Header]\nDate,2024-03-01\n[Data]\n{PLAIN}",
    "a section below": f"[Data],,\n{PLAIN},,\n[Settings],,\nversion,1,\n",
    "a section below, and no title above": f"{PLAIN}[Settings]\nversion,1\n",
    "a section with some of the columns": f"[Data]\n{PLAIN}[Cloud]\nsample,a,b,c\n007,1,2,3\n",
    "a sample that is commented out": f"{PLAIN}# 008,b,c\n",
    "an unused cell that does not decode": f"x,{HEADER}\udce9,{FIRST},{SECOND}".encode(errors="surrogateescape"),
    "Excel's hint": f"sep=,\n{PLAIN}",
    "comments": f"# one, two, three, four\n#{HEADER}{FIRST}# later\n{SECOND}",
    "upper case": HEADER.upper() + FIRST + SECOND,
    "spaces": f'sample , fastq, note\n 007 , a b.fq, "café, noir" \n{SECOND}',
    "delimiters at the end": PLAIN.replace("\n", ",,\n"),
    "row names": f'"",{HEADER}1,{FIRST}2,{SECOND}',
    "two files joined": f"\ufeff{HEADER}{FIRST}\ufeff{HEADER}{SECOND}",
    "line break in another column": f'x,{HEADER}"a\nb",{FIRST},{SECOND}',
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(read, form, caplog):
    assert [(spec.label, spec.command[1:]) for spec in read(FORMS[form])] == [(row[0], row) for row in ROWS]
    assert not caplog.records


def test_whatever_the_csv_module_writes_is_read_back(read):
    chance = random.Random(1)
    for _ in range(300):
        quoting = chance.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
        texts = ["".join(chance.choices("ab0 ,;\t|\"'\\{}$é", k=chance.randrange(6))) for _ in range(8)]
        texts = texts if quoting == csv.QUOTE_ALL else [text.strip() for text in texts]
        rows = [[f"s{n}", *texts[2 * n : 2 * n + 2]] for n in range(4)]
        text = saved([["sample", "fastq", "note"], *rows], delimiter=chance.choice(",;\t"), quoting=quoting)
        assert [spec.command[1:] for spec in read(text)] == rows, text


@pytest.mark.parametrize("text", ["sample\n007\nb c\n", "My samples\n\nsample\n007\nb c\n", "sep=,\nsample\n007\nb c"])
def test_one_column(read, text):
    assert [spec.label for spec in read(text, ["echo", "{sample}"])] == ["007", "b c"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (PLAIN.replace("fastq", "fasta"), "no column 'fastq'. Did you mean fasta?"),
        (PLAIN.replace("sample,", "id,"), "no column 'sample'"),
        (PLAIN + FIRST, "line 4: the key '007' in 'sample' is also on line 2"),
        (PLAIN + ",a,b\n", "line 4: the key column 'sample' is empty"),
        (f"Title\n{PLAIN}\nx,y\n", "line 6: the row 'x' has 2 cells, but the header on line 2 has 3"),
        (PLAIN + "x,y,Smith, J.\n", "line 4: the row 'x' has 4 cells"),
        (PLAIN.replace("\n", ",\n") + "x,y,Smith, J.,\n", "line 4: the row 'x' has 5 cells"),
        (f'{HEADER}x,y,"open\n{FIRST}', "line 2: a quote does not end with its cell"),
        (f'{HEADER}x,y,"two\nlines"\n', "line 2: the cell in the column 'note' holds a line break"),
        ("sample,fastq,note,note\na,b,c,d\n", "line 1: two columns have the name 'note'"),
        (PLAIN + "Total,12,\n", "line 4: the row 'Total' looks like a total"),
        (PLAIN + "Total,12,5\n", "line 4: the row 'Total' looks like a total"),
        (f"{HEADER}{FIRST}Subtotal,1,\n{SECOND}", "line 3: the row 'Subtotal' looks like a total"),
        (PLAIN + "Printed in March,,\n", "line 4: the row 'Printed in March' looks like a title or a note"),
        (f"{HEADER}{FIRST},,\nControls,,\n{SECOND}", "line 4: the row 'Controls' looks like a title"),
        (f"{HEADER}{FIRST}[Controls],,\n{SECOND}", "line 3: the rows below [Controls] may be more samples"),
        (PLAIN + "#x,y,z\n", "line 4: the row '#x' looks like a comment"),
        (PLAIN + "fastq,sample,note\nf,s,n\n", "two headers with the columns that you use, on lines 1 and 4"),
        (PLAIN + "\nsample,fastq,note,more\ns,f,n,m\n", "two headers with the columns that you use, on lines 1 and 5"),
        (PLAIN.encode("cp1252"), "line 2: the cell in the column 'note' does not decode"),
        (f"{HEADER},-,(mg)\n{FIRST}", "line 2: the row '-' looks like a row of units"),
        (f"{HEADER},,mg\na,b,1.5\n", "line 2: the row 'mg' looks like a row of units"),
        (f"{HEADER}a,b,c\0\n", "line 2 has a NUL character"),
        (HEADER, "no rows below its header"),
        ("\n,,\n", "sheet"),
        ("", "is empty"),
        (b"PK\x03\x04\0\0", "save the sheet as CSV"),
    ],
)
def test_a_faulty_sheet_is_refused_by_name(read, text, words):
    with pytest.raises(ConfigurationError) as error:
        read(text)
    assert words in str(error.value)


def test_a_cell_that_spells_a_missing_column_is_no_header(read):
    with pytest.raises(
        ConfigurationError, match="no column 'sample'.* line 1, has 'id', 'kind'. If line 3 is the header"
    ):
        read("id,kind\na,control\nb,sample\nc,control\n", ["echo", "{sample}"], key=None)


@pytest.mark.parametrize(
    "word",
    [
        *("{print $1}", "{print}", "NR>1{next}", "{ s += $2 } END { print s }", "{if (x) {exit}}", "{{print $1}}"),
        *("${HOME}", "${x:-y}", "a{1..3}", "{a,b}.txt", "[0-9]{3}", "{}", "{ echo a; }", "{", "}{"),
        *('{"a": {"b": 1}}', "{sample: .name}"),
    ],
)
def test_other_braces_stay(read, word):
    assert read(PLAIN, ["echo", word, "{sample}"])[0].command == ["echo", word, "007"]


@pytest.mark.parametrize(
    ("word", "filled"),
    [
        ("{sample}{sample}.txt", "007007.txt"),
        ("{{sample}} {{other}}", "{sample} {other}"),
        ("{{{sample}}}", "{007}"),
        ('{"n":{sample}}', '{"n":007}'),
        ('{print "{sample}", $1}', '{print "007", $1}'),
        ("{read 1}", "r"),
    ],
)
def test_placeholders(read, word, filled):
    assert read("sample,read 1\n007,r\n", ["echo", word])[0].command == ["echo", filled]


@pytest.mark.parametrize("name", ["smaple", "other", "read 2", "read_1", "sample:3"])
def test_a_misspelt_column_is_refused_wherever_it_is(read, name):
    word = f"{{{name}}}"
    for fields in ({"env": {"A": word}}, {"inputs": [word]}, {"stderr": word}, {"settings": {"request_cpus": word}}):
        with pytest.raises(ConfigurationError, match=f"no column '{name}'"):
            read("sample,read 1\n007,r\n", JobSpec(["true"], **fields))


def test_every_field_is_filled_and_an_empty_cell_asks_for_nothing(read, tmp_path):
    template = JobSpec(
        ["run", tmp_path, 3],
        env={"S": "{sample}"},
        inputs=["{extra}"],
        outputs=["{sample}.bam"],
        stdout="{sample}.out",
        stderr=tmp_path / "{sample}.err",
        settings={"request_memory": "{memory}", "priority": 5},
    )
    full, empty = read("sample,memory,extra\na,2G,x.txt\nb,,\n", template)
    assert full == JobSpec(
        ["run", str(tmp_path), "3"],
        env={"S": "a"},
        inputs=["x.txt"],
        outputs=["a.bam"],
        stdout="a.out",
        stderr=f"{tmp_path}/a.err",
        settings={"request_memory": "2G", "priority": 5},
        label="a",
    )
    assert (empty.inputs, empty.settings["request_memory"]) == ([], "")


@pytest.mark.parametrize(
    ("settings", "cell", "words"),
    [({"request_memory": "{x}"}, "lots", "request_memory = 'lots'"), ({"+A": '"{x}"'}, "$$(B)", "as plain text")],
)
def test_an_unusable_setting_is_refused_with_its_line(read, settings, cell, words):
    with pytest.raises(ConfigurationError, match=f"line 3: .*{words}"):
        read(f"sample,x\na,1\nb,{cell}\n", JobSpec(["true"], settings=settings))


@pytest.mark.parametrize(
    ("template", "words"),
    [(["sh", "-c", "echo ${note} {sample}"], "Write {note} for the column"), (["true"], "no subjob would get its row")],
)
def test_a_command_that_would_miss_its_cells_is_refused(read, template, words):
    with pytest.raises(ConfigurationError, match=words):
        read(PLAIN, template)


def test_an_empty_cell_inside_a_word_has_to_be_allowed(read):
    sheet, word = "sample,dir\na,/x\nb,\n", "{dir}/tmp"
    fields = [{"env": {"A": word}}, {"outputs": [word]}, {"cwd": "{dir}"}, {"settings": {"description": word}}]
    for template in (["echo", word], *(JobSpec(["true"], **field) for field in fields)):
        with pytest.raises(ConfigurationError, match=r"line 3: the column 'dir' is empty.*\{dir\?\}"):
            read(sheet, template)
    assert [spec.command[1:] for spec in read(sheet, ["echo", "{dir?}/tmp", "{dir}"])] == [
        ["/x/tmp", "/x"],
        ["/tmp", ""],
    ]
    assert read("sample,ok?\na,yes\n", ["echo", "{ok?}"])[0].command == ["echo", "yes"]
    with pytest.raises(ConfigurationError, match="no column 'dri'"):
        read(sheet, ["echo", "{dri?}"])


def test_an_encoding_is_named_and_never_guessed(read, tmp_path):
    sheet = "sample\n肝臓\n".encode("shift_jis")
    with pytest.raises(ConfigurationError, match="line 2: .*--encoding"):
        read(sheet, ["echo", "{sample}"])
    assert read(sheet, ["echo", "{sample}"], encoding="shift_jis")[0].label == "肝臓"
    with pytest.raises(ConfigurationError, match="line 2 does not decode.*--encoding"):
        from_lines(tmp_path / "sheet", ["echo", "{}"])
    assert from_lines(tmp_path / "sheet", ["echo", "{}"], encoding="shift_jis")[1].command == ["echo", "肝臓"]
    with pytest.raises(ConfigurationError, match="no column 'größe'.*--encoding"):
        read("sample,größe\na,1\n".encode("cp1252"), ["echo", "{größe}"])
    for encoding in ("klingon", "hex", "utf-16"):
        with pytest.raises(ConfigurationError, match=encoding):
            read(sheet, encoding=encoding)


def test_of_two_sections_with_the_columns_one_has_to_be_chosen(read):
    sheet = "[Data]\nsample,i\n" + "".join(f"s{n},A\n" for n in range(300)) + "[Cloud]\nsample,p,q\ns1,x,y\n"
    with pytest.raises(ConfigurationError, match=r"\[Data\] on line 2 and \[Cloud\] on line 304.*--section"):
        read(sheet, ["echo", "{sample}"])
    assert [len(read(sheet, ["echo", "{sample}"], section=name)) for name in ("data", "[Cloud]")] == [300, 1]
    with pytest.raises(ConfigurationError, match="Its sections: Data, Cloud"):
        read(sheet, section="Dat")


def test_rows_that_only_resemble_something_else_are_samples(read):
    sheet = 'sample,kind\nTotal RNA,sample\n"#2",control\nc,\n'
    assert [spec.label for spec in read(sheet, ["echo", "{sample}"])] == ["Total RNA", "#2", "c"]


def test_the_index_is_the_subjobs_unless_it_is_a_column(read, tmp_path):
    template = ["echo", "{index}", "{{index}}", "${index}"]
    assert read("sample\na\n\nb\n", template)[1].command == ["echo", "1", "{index}", "${index}"]
    assert from_lines(tmp_path / "sheet", template)[2].command == ["echo", "2", "{index}", "${index}"]
    assert read("sample,Index\na,ACGT\n", template[:2])[0].command == ["echo", "ACGT"]


@pytest.mark.parametrize(
    ("piece", "count", "words"),
    [(b"\n", 5_000_000, "blank lines"), (b"a,", 125 << 20, "4 MiB"), (b"a,", 2_000_000, "100,000 cells")],
)
def test_a_huge_sheet_is_refused_under_a_cap_on_memory(tmp_path, piece, count, words):
    (tmp_path / "sheet").write_bytes(piece * count)
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (700 << 20, 700 << 20))
    assert words in cli("run", "--table", tmp_path / "sheet", "echo", "{a}", code=2, preexec_fn=cap)[1]
    (tmp_path / "sheet").unlink()


def test_lines(tmp_path):
    (tmp_path / "list").write_text("a\n\n{}\n")
    sweep = from_lines(tmp_path / "list", JobSpec(["echo", "{}"], stdout="{}.out"))
    assert [(spec.command[1], spec.stdout) for spec in sweep] == [("a", "a.out"), ("{}", "{}.out")]
    assert len(sweep) == 2 and list(sweep[1:]) == [sweep[-1]]


def test_the_command_line_takes_an_encoding_and_a_section(tmp_path):
    (tmp_path / "sheet").write_bytes("[A]\nid\nx\n[B]\nid\n肝臓\n".encode("shift_jis"))
    options = ("--table", tmp_path / "sheet", "--section", "B", "--encoding", "shift_jis")
    assert cli("run", *options, "echo", "{index}:{id}")[0] == "0:肝臓\n"
