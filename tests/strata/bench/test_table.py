import json
import sys
from xml.etree import ElementTree

import msgspec
import pytest

from benchmarks import chart
from strata.bench.client import BenchError
from strata.bench.table import RowResult
from tests.support.cli import strata

# The fields that are read, as llama.cpp prints them. The first samples are its slow ones.
LLAMA_BENCH = """
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
if "-lm" in options:
    sys.exit("error: invalid parameter for argument: -lm")
print(json.dumps({"samples_ts": [1, 1, 1, *[500.0] * 20][-int(options["-r"]):]}))
"""
BATCHED_BENCH = """print('\\n{"pl": 32, "speed_tg": 1.0}\\n{"pl": 32, "speed_tg": 900.0}\\n')"""
SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"timings": {"predicted_per_second": 70.0}}).encode())
    do_POST = do_GET

HTTPServer(("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1])), Handler).serve_forever()
"""


@pytest.fixture
def table(tmp_path, launches, monkeypatch):
    """Runs the command. `files` has what it would have written."""
    files = []
    monkeypatch.setattr(
        "strata.bench.table.provide_synthetic",
        lambda _, preset, tiny, skew, console, tokenizer: files.append((preset, skew, tokenizer)),
    )

    def table(*words):
        code, out, err = strata("bench", "--table", tmp_path, "--repeats", 1, "--json", *words)
        return code, {row["row"]: row for row in map(json.loads, out.splitlines())}, err

    table.files = files
    return table


def test_rows_share_servers_and_a_failed_one_costs_only_its_own(table, launches):
    def prepare(engine):
        if engine.config.settings.pcie_frac == 0:
            raise BenchError("no room")

    launches.prepare = prepare
    code, rows, err = table("--rows", "a,B,C,D,E,F,G,H,I,J", "--kv", "int8", "--batch", 3)
    assert (code, "".join(rows)) == (1, "ABDCEGHJI") and "error: row F: no room" in err
    settings = [engine.config.settings for engine in launches.engines]
    assert [each.spec for each in settings] == [0, 4, 0, 0, 0, 4]
    assert [each.vram_limit_mib for each in settings[1:5]] == [None, 24576, 24576, None]
    assert {(each.kv, each.batch) for each in settings} == {("int8", 3)}
    assert [skew for _, skew, _ in table.files] == [0, 0, 0.35, 0.35, 0, 0]
    assert (rows["C"]["value"], rows["C"]["unit"]) == (
        rows["C"]["timed"]["median"]["window_ms"],
        "ms",
    )
    assert rows["A"]["target"] == 250
    assert (
        rows["B"]["target"] is None and "cut to decode 128 at depth 383" in rows["B"]["notices"][0]
    )


def test_the_peer_runs_beside_each_row(table, launches, tmp_path):
    programs = {"bench": LLAMA_BENCH, "batched-bench": BATCHED_BENCH, "server": SERVER}
    (folder := tmp_path / "build/bin").mkdir(parents=True)
    for name, source in programs.items():
        (folder / f"llama-{name}").write_text(f"#!{sys.executable}\n{source}")
        (folder / f"llama-{name}").chmod(0o755)
    launches.prepare = lambda engine: setattr(engine, "pause_seconds", 0.0005)
    code, rows, err = table("--rows", "E,G,I,J,K", "--peer", tmp_path)
    assert code == 1 and "row G" in err and "invalid parameter for argument: -lm" in err
    peers = {letter: row["peer"] for letter, row in rows.items()}
    assert peers == {"E": 70, "G": None, "I": 8, "J": 500, "K": 900}
    command = rows["J"]["timed"]["peer"]["command"]
    assert command.count("-ub") == 1 and command[command.index("-ub") + 1] == "2048"
    assert [tokenizer for _, _, tokenizer in table.files] == [True, False, False]


def test_the_chart_draws_gains_to_scale(table):
    _, rows, _ = table("--rows", "A,C")
    rows["A"] |= {"value": 300, "peer": 100, "work": "<b>"}
    rows["C"] |= {"value": 4, "peer": 6}
    svg = ElementTree.fromstring(chart.draw(msgspec.convert(list(rows.values()), list[RowResult])))
    thrice, half_again = (float(bar.get("width")) for bar in svg.findall("*[@class='bar']"))
    assert thrice == pytest.approx(2 * half_again, abs=1)
    assert {"<b>", "3.0\u00d7", "4.0 vs 6.0 ms"} <= set(svg.itertext())
