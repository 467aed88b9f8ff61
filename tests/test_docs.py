"""Every command in the docs is read by the real command line."""

import re
import shlex
from itertools import takewhile
from pathlib import Path

import pytest
import typer

from strata.bench.synthetic import PRESETS
from strata.cli import app
from strata.settings import resolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("configs/*.toml"))]
COMMANDS = typer.main.get_group(app).commands
WRAPPERS = {"deploy/local.sh": "serve", "deploy/submit.sh": "submit"}
PROGRAM = re.compile(
    r"(?:^|&& |-- )(?:[A-Z_]+=\S+ )*(?:\S*python3? (?:-m )?)?"
    r"(?:\S*bin/)?((?:strata|(?:deploy|benchmarks)/\S+)(?: .*|$))"
)
PLACEHOLDER = re.compile(r"\[[^]]*\]|…")


def commands_in(text):
    """The words of each command in a code block, in backticks or in a config file's comment."""
    text = re.sub(r"\\\n\s*", "", text)
    fenced = "\n".join(re.findall(r"(?ms)^```\w*\n(.*?)^```", text)).splitlines()
    for code in [
        *fenced,
        *re.findall(r"(?m)^(?:#| ) {3,}(.*)", text),
        *re.findall("`(.+?)`", text),
    ]:
        if found := PROGRAM.search(code.strip()):
            words = shlex.split(PLACEHOLDER.sub("", found[1]), comments=True)
            yield list(takewhile(lambda word: word not in (">", "|", "&", "&&"), words))


def check(program, *words):
    if program in WRAPPERS:
        words = (WRAPPERS[program], *words)
    elif program != "strata":
        source = (ROOT / program).read_text()
        flags = [word.partition("=")[0] for word in words if word.startswith("--")]
        assert program.startswith("deploy/") or all(f'"{flag}"' in source for flag in flags)
        return
    if words in ((), ("--help",)):
        return
    name, *rest = ("serve", *words) if words[0] == "--serve" else words
    assert name in COMMANDS
    if rest and "--help" not in rest:  # a command's name alone need not have what it requires
        context = COMMANDS[name].make_context(name, rest)
        # A user's own config file is not here.
        settings = re.sub(r"--config (?!configs/)\S+", "", shlex.join(context.args))
        resolve(shlex.split(settings), {"STRATA_API_KEY": "key"})
        assert context.params.get("synthetic") in (None, "PRESET", *PRESETS)


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=f"{page.name}: {' '.join(words)}")
        for page in PAGES
        for words in commands_in(page.read_text(encoding="utf-8"))
    ],
)
def test_a_documented_command(words, monkeypatch):
    monkeypatch.chdir(ROOT)
    check(*words)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Run `strata serv MODEL`.", "serv"),
        ("    .venv/bin/strata bench MODEL \\\n        --repeats often  # a note", "integer"),
        ("```sh\nX=1 deploy/local.sh MODEL --prefil 3\n```", "unknown flag --prefil"),
        ("#   python -m strata serve --config configs/none.toml", "cannot read"),
        ("    python benchmarks/soak.py --for-ever", "assert"),
    ],
)
def test_a_wrong_command_would_be_found(text, message):
    (words,) = commands_in(text)
    with pytest.raises(Exception, match=message):
        check(*words)
