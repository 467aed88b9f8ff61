"""What benchmarks/cpu_pipeline.py chooses to time."""

import pytest

from benchmarks import cpu_pipeline


def chosen(monkeypatch, words):
    found = {}
    monkeypatch.setattr("sys.argv", ["cpu_pipeline", *words.split()])
    monkeypatch.setattr(
        cpu_pipeline, "run", lambda options, *_: found.update(cpu_pipeline.chosen_trials(options))
    )
    cpu_pipeline.main()
    return {stages: list(trials) for stages, trials in found.items()}


def test_each_case_runs_on_the_stages_named_for_it(monkeypatch):
    assert chosen(monkeypatch, "real") == {2: ["copying", "prose"]}
    only = chosen(monkeypatch, "synthetic --only prompt:4,repeat:2,streams:4")
    assert only == {4: ["prompt", "streams"], 2: ["repeat"]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--only prose:2", "takes the cases repeat, prompt, streams"),
        ("--only prompt", "needs a number of stages"),
        ("--only prompt:1", "at least 2 stages"),
        ("--only prompt:2 --stages 4", "not allowed with"),
    ],
)
def test_a_wrong_choice_is_refused(monkeypatch, capsys, words, message):
    with pytest.raises(SystemExit) as ending:
        chosen(monkeypatch, f"synthetic {words}")
    assert message in f"{ending.value} {capsys.readouterr().err}"
