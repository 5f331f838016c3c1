import gzip
import math
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

BARS = "Date,Open,High,Low,Close,Volume,Symbol\n2024-03-15,1,3,1,2,50,{}\n"


def test_summarises_data(programs, tmp_path):
    (tmp_path / "a.csv").write_text(
        "Date,Open,High,Low,Close,Volume\n04/04/2024,1,9,1,4,10\n03/04/2024,1,3,0.5,2,5\n", "utf-16"
    )
    assert "--date-order" in programs.error("hearth", "data", tmp_path / "a.csv")
    result = programs.result("hearth", "data", tmp_path / "a.csv", "--date-order", "dmy")
    expected = {"bars": 2, "volume": 15, "first_close": 2, "last_close": 4, "skipped_rows": 0}
    expected |= {"first_time": "2024-04-03T00:00:00Z", "low": 0.5, "high": 9, "mean_close": 3}
    assert {key: result[key] for key in expected} == expected
    assert result["close_stddev"] == pytest.approx(math.sqrt(2))


def test_says_what_it_did_not_use(programs, tmp_path):
    (tmp_path / "a.csv").write_text(
        'Tag;Auf;Hoch;Tief;"Schluss, EUR";Notiz\n15.03.2024;1;3;1;2;x\n'
    )
    (tmp_path / "notes.md").write_text("")
    assert '"Tag", "Auf", "Hoch"' in programs.error("hearth", "data", tmp_path)
    run = ("hearth", "data", "--columns", "open=Auf,high=Hoch,low=4,close=Schluss, EUR", tmp_path)
    result = programs.result(*run)
    expected = {"series": 1, "last_close": 2, "volume": 0, "missing_volumes": 1}
    expected |= {"ignored_columns": ["Notiz"], "ignored_files": ["notes.md"]}
    assert {key: result[key] for key in expected} == expected
    shown = programs.run(*run).stdout
    assert "volume           missing\n" in shown
    assert "Ignored columns: Notiz\n" in shown


def test_summarises_edges_and_graphs(programs, tmp_path):
    edges = tmp_path / "edges.csv.gz"
    edges.write_bytes(gzip.compress(b"source,target,weight\n0,2,0.5\n"))
    (tmp_path / "nodes.csv").write_text("id,label,split\n0,a,train\n1,b,val\n2,a,test\n")
    (tmp_path / "features.csv").write_text("1\n2\n4\n")
    result = programs.result("hearth", "data", "--as", "edges", edges, "--undirected")
    assert (result["nodes"], result["edges"], result["weighted"]) == (3, 2, True)
    result = programs.result("hearth", "data", "--as", "graph", tmp_path)
    assert (result["nodes"], result["edges"], result["classes"]) == (3, 1, 2)
    assert "needs --as edges" in programs.error("hearth", "data", edges, "--undirected")
    assert "ROLE=NAME" in programs.error("hearth", "data", edges, "--columns", "open")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-be", "utf-32", "cp1252"])
def test_detects_the_encoding(programs, tmp_path, encoding):
    (tmp_path / "a.csv").write_text(BARS.format("Société"), encoding)
    result = programs.result("hearth", "data", tmp_path / "a.csv")
    assert result["symbols"] == ["Société"]
    assert bool(result["warnings"]) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(programs, tmp_path, encoding):
    rows = "".join(f"a{i},b\n" for i in range(300_000))
    (tmp_path / "e.csv").write_text(f"source,target\n{rows}café,b\ncafé,b\n", encoding)
    assert (
        programs.result("hearth", "data", "--as", "edges", tmp_path / "e.csv")["nodes"] == 300_002
    )


def test_the_user_settles_the_encoding(programs, tmp_path):
    (tmp_path / "a.csv").write_text(BARS.format("トヨタ"), "shift_jis")
    run = ("hearth", "data", tmp_path / "a.csv", "--encoding")
    assert programs.result(*run, "shift_jis")["symbols"] == ["トヨタ"]
    assert "a.csv:2: the byte 0x83 begins no character of utf-8" in programs.error(*run, "utf-8")
    assert 'no encoding "elvish"' in programs.error(*run, "elvish")


def test_unpacks_files_and_pipes_and_refuses_damage(programs, tmp_path):
    text = BARS.format("A").encode()
    packed = gzip.compress(text)
    zstd = subprocess.run(["zstd"], input=text, capture_output=True, check=True).stdout
    for content in (packed, zstd):
        (tmp_path / "a").write_bytes(content)
        assert programs.result("hearth", "data", tmp_path / "a")["volume"] == 50
        with subprocess.Popen(["cat", tmp_path / "a"], stdout=subprocess.PIPE) as pipe:
            assert (
                programs.result("hearth", "data", "/dev/stdin", stdin=pipe.stdout)["volume"] == 50
            )
    (tmp_path / "a").write_bytes(packed[:-4])
    assert "cut short within its gzip" in programs.error("hearth", "data", tmp_path / "a")
    (tmp_path / "a").write_bytes(packed[:-8] + bytes(4) + packed[-4:])
    assert "the gzip data is damaged" in programs.error("hearth", "data", tmp_path / "a")


def test_the_end_of_a_long_file_settles_its_start(programs, tmp_path):
    rows = "".join(f"03/04/2024;1;1;1;1,250;S{i}\n" for i in range(100_000))
    text = f"date;open;high;low;close;symbol\n{rows}13/04/2024;1;1;1;1,5;S0\n"
    (tmp_path / "a.gz").write_bytes(gzip.compress(text.encode()))
    result = programs.result("hearth", "data", tmp_path / "a.gz")
    assert (result["bars"], result["first_close"]) == (100_001, 1.25)
    assert result["first_time"] == "2024-04-03T00:00:00Z"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's accounting of memory")
def test_a_matrix_takes_at_most_twice_its_size(programs, tmp_path):
    rows, columns, fixed = 100, 100_000, 16 << 20
    (tmp_path / "nodes.csv").write_text(
        "id,label,split\n" + "".join(f"{i},0,\n" for i in range(rows))
    )

    def peak_bytes(width):
        header = f"%%MatrixMarket matrix array real general\n{rows} {width}\n"
        (tmp_path / "features.mtx").write_text(header + "0.5\n" * (rows * width))
        # The program waits at the pipe of edges, after it has read the features.
        with programs.start("hearth", "data", "--as", "graph", tmp_path) as process:
            with (tmp_path / "edges.csv").open("w") as edges:
                status = Path(f"/proc/{process.pid}/status").read_text()
                edges.write("0 1\n")
            assert process.wait() == 0
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    os.mkfifo(tmp_path / "edges.csv")
    result = 4 * rows * columns
    assert result / 2 < peak_bytes(columns) - peak_bytes(1) <= 2 * result + fixed


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's accounting of memory")
def test_running_out_of_memory_names_the_file(programs, tmp_path):
    (tmp_path / "e.gz").write_bytes(gzip.compress(b"0 1\n" * 1_000_000) * 100)

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))

    error = programs.error("hearth", "data", "--as", "edges", tmp_path / "e.gz", preexec_fn=limit)
    assert "e.gz: there is not enough memory" in error


def test_a_row_has_a_limit(programs, tmp_path):
    (tmp_path / "e.gz").write_bytes(gzip.compress(b"x" * (17 << 20)))
    assert "e.gz:1: the row is beyond the limit" in programs.error(
        "hearth", "data", tmp_path / "e.gz"
    )
