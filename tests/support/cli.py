"""Runs the `strata` command in this process."""

import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

import pytest

from strata.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def strata(*words):
    environ = {name: text for name, text in os.environ.items() if not name.startswith("STRATA_")}
    with (
        mock.patch.object(sys, "argv", ["strata", *map(str, words)]),
        mock.patch.dict(os.environ, environ, clear=True),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as end,
    ):
        main()
    return Outcome(end.value.code, out.getvalue(), err.getvalue())
