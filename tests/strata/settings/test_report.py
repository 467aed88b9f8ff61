from io import StringIO

from rich.console import Console

from strata.settings import resolve
from strata.settings.report import Report
from strata.settings.table import FLAGS


def printed(*configs):
    """The lines that one report prints for each config in turn."""
    console = Console(width=30)
    report, batches = Report(console), []
    for config in configs:
        console.file = StringIO()
        report(config)
        batches.append([" ".join(line.split()) for line in console.file.getvalue().splitlines()])
    return batches


def test_the_config_is_directly_under_argv():
    argv = ["--prefill", "0", "--api-key", "hunter2"]
    [lines] = printed(resolve(argv, {"STRATA_PORT": "9", "STRATA_NONSENSE": "1"}))
    assert lines[0] == "argv: --prefill 0 --api-key '<hidden>'"
    assert lines[1].startswith("effective config")
    rows, rest = lines[2 : 2 + len(FLAGS)], lines[2 + len(FLAGS) :]
    assert [row for row in rows if row.startswith("*")] == ["* prefill 1 argv, asked 0"]
    assert {"port 9 environment", "api-key <hidden> argv", "host 127.0.0.1 default"} <= set(rows)
    assert rest == [
        "--prefill 0 is below the minimum 1, using 1",
        "notice: STRATA_NONSENSE means nothing here",
    ]


def test_later_reports_hold_only_what_is_new():
    start = resolve(["--max-context", "900", "--spec", "4"], {})
    settled = start.settle("prefill", 64, "as much as fits").settle("max-context", 99, "too large")
    _, second, third = printed(start, settled, settled)
    assert settled.fingerprint in second[0]
    assert second[1:] == [
        "prefill 64 default",
        "* max-context 99 argv, asked 900",
        "--prefill is settled as 64: as much as fits",
        "--max-context 900 is too large, using 99",
    ]
    assert third == []


def test_a_users_text_stays_text():
    command_line = ["--prompt", "[/red]:smile:\n\x1b[2J\udcff"]
    [lines] = printed(resolve([], {}, command_line=command_line))
    assert lines[0] == r"argv: --prompt '[/red]:smile:\n\x1b[2J\udcff'"
