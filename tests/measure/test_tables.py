import os
import subprocess
import sys
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stockade.errors import InputError
from stockade.measure.read.table_values import Column
from tests.measure.made import report, table

CLEAN = "task,model,solved,tokens\ncafé,m,1,1200\nb,m,0,300\nc,m,1,2500000\nd,m,1,\n"
SAVED = {
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "model in capitals": CLEAN.replace("b,m", "b,M").encode(),
    "windows": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "title and empty rows": f"Runs, March,,,\n,,,\n{CLEAN},,,\n\n".encode(),
    "separator hint": f"sep=;\n{CLEAN.replace(',', ';')}".encode(),
    "comma in a name": CLEAN.replace(",", ";").replace("tokens", "tokens;Notes, if any, here").encode(),
    "semicolon in a name": CLEAN.replace("tokens", "tokens,Notes; if any | none").encode(),
    "from R": "".join(f'"","{line.replace(",", chr(34) + "," + chr(34))}"\n' for line in CLEAN.splitlines()).encode(),
    "totals": f"{CLEAN}Total,,3,2501500\n".encode(),
    "totals under a model": f"{CLEAN}TOTAL,m,3,2501500\n".encode(),
    "totals with no label": f"{CLEAN},,3,2501500\nAverage,,0.75,833833.33\n".encode(),
    "german": "Task;Model;Solved;Tokens\ncafé;m;WAHR;1.200\nb;m;FALSCH;300\nc;m;1,0;2.500.000\nd;m;1;#N/A".encode(),
    "typed": (
        ' Task ID, Model , Success, Total Tokens\ncafé, m , TRUE, "1,200"\nb,m,no,300.0\nc,m,100%,2.5E+06\nd,m,y'
    ).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_table_reads_as_a_clean_one(tmp_path, name):
    path = tmp_path / "runs.csv"
    path.write_text(CLEAN, encoding="utf-8")
    clean = report(path, budget=2000)
    assert (clean.result["tasks"], clean.result["solved"], clean.result["unknown"]) == (4, 1, 1)
    path.write_bytes(SAVED[name])
    saved = report(path, budget=2000).json
    assert [saved[key] for key in ("results", "series")] == [clean.json[key] for key in ("results", "series")]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (["a", "m", "maybe", 5, ""], "solved is 'maybe'"),
        (["a", "m", 1, -5, ""], "tokens is '-5'"),
        (["a", "m", 1, "5k", ""], "tokens is '5k'"),
        (["a", "m", 1, "500.000", ""], "thousands"),
        (["", "m", 1, 5, ""], "names no task"),
        (["a", "m", 1, 5, "odd"], "status is 'odd'"),
    ],
)
def test_a_wrong_cell_is_named(tmp_path, row, said):
    ran = report(table(tmp_path / "runs.csv", "task model solved tokens status", row))
    assert ran.status == 2
    assert "runs.csv, line 2" in ran.err
    assert said in ran.err


def test_a_date_is_read_only_where_it_can_mean_one_day(tmp_path):
    def released(text):
        rows = [["a", "old", 0, 5, "2024-01-01"], ["a", "new", 1, 5, text]]
        return report(table(tmp_path / "runs.csv", "task model solved tokens released", *rows))

    for text in ("2025-11-13 00:00:00", "13.11.2025", "11/13/2025", "13 Nov 2025"):
        assert released(text).json["trends"][0]["points"][1]["released"] == "2025-11-13"
    assert "clearly one date" in released("11/03/2025").err


def column(*cells):
    return Column(Path("runs.csv"), "name", [f"line {row}" for row in range(len(cells))], cells)


def test_a_column_settles_the_order_of_its_dates():
    assert column("16/04/2025", "05/02/2026").dates() == [date(2025, 4, 16), date(2026, 2, 5)]
    assert column("4/16/25", "5/2/26").dates() == [date(2025, 4, 16), date(2026, 5, 2)]
    assert column("45763", "45763.5", 45763).dates() == [date(2025, 4, 16)] * 3
    for unsettled in (["16/04/2025", "04/16/2025", "05/02/2026"], ["2025"], ["31/02/2025"]):
        with pytest.raises(InputError, match="clearly one date"):
            column(*unsettled).dates()


def test_a_column_settles_its_decimal_mark():
    assert column("399.875", "666.5").numbers(whole=True) == [399.875, 666.5]
    assert column("399.875", "1.200.000").numbers(whole=True) == [399_875, 1_200_000]
    assert column("15.000", "1.200").numbers(whole=True) == [15_000, 1200]
    assert column("1,200", "6.5").numbers() == [1200, 6.5]
    assert column("1,200", "6,5").numbers() == [1.2, 6.5]
    with pytest.raises(InputError, match="thousands"):
        column("1,200", "45").numbers()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.integers(0, 10**12), st.sampled_from(["", ",", " ", "\xa0", "'"]), st.text("0123456789.,/-e% ", max_size=12))
def test_a_cell_is_read_rightly_or_refused(count, mark, noise):
    assert column(f"{count:,}".replace(",", mark)).numbers(whole=True) == [count]
    for read in (Column.numbers, Column.scores, Column.dates):
        try:
            assert len(read(column(noise))) == 1
        except InputError as error:
            assert "runs.csv, line 0" in error.message


def test_a_task_may_be_named_like_a_total(tmp_path):
    rows = [["a", "m", 1, 5], ["sum", "m", 1, 7], ["total", "m", 0, 9]]
    assert report(table(tmp_path / "runs.csv", "task model solved tokens", *rows[::-1])).result["tasks"] == 3
    assert "a task or a row of totals" in report(table(tmp_path / "runs.csv", "task model solved tokens", *rows)).err


def test_other_column_names(tmp_path):
    path = table(tmp_path / "runs.csv", "task model won spent", ["a", "m", 1, 5])
    assert "--column score=NAME" in report(path).err
    assert report(path, "--column", "score=won", "--column", "tokens=Spent").result["solved"] == 1


def test_a_copy_counts_once_and_equal_rows_are_epochs(tmp_path):
    for name in ("one.csv", "two.csv"):
        table(tmp_path / name, "benchmark task model solved tokens", *[["x", "a", "m", won, 5] for won in (1, 1, 1, 0)])
    result = report(tmp_path).result
    assert (result["runs"], result["solved"]) == (4, 0.75)


def test_statuses_and_the_cap(tmp_path):
    rows = [["a", 0, 5, "timeout"], ["b", "", 5, "infra_failed"], ["c", 0, 5, "refusal"], ["d", 0, 510, ""]]
    path = table(tmp_path / "runs.csv", "task solved tokens status", *rows)
    assert report(path).result["unknown"] == 2
    assert "--cap" in report(path).json["notes"][-1]
    result = report(path, "--cap", 500).result
    assert [result[key] for key in ("unknown", "stopped", "errored", "refused", "capped")] == [3, 1, 1, 1, 1]


@pytest.mark.parametrize("name", ["cut.jsonl", "cut.parquet", "cut.csv"])
def test_a_cut_table_is_a_gap(tmp_path, name):
    (tmp_path / name).write_text('task,solved,tokens\na,1,5\n"b' if "csv" in name else '{"task": "a", "sol')
    ran = report(tmp_path / name)
    assert (ran.status, name in ran.json["gaps"][0]) == (3, True)


def test_a_letter_that_the_terminal_cannot_show_is_spelled_out(tmp_path):
    path = table(tmp_path / "runs.csv", "task model score", ["a", "Zoë", 1])
    command, environment = [sys.executable, "-m", "stockade", "report", path], {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0 and r"Zo\xeb solved 100%" in done.stdout, done.stderr


def test_an_empty_file_is_a_gap_and_no_fault_of_its_encoding(tmp_path, caplog):
    (path := tmp_path / "runs.csv").touch()
    assert report(path).status == 3 and caplog.messages == []
