from pathlib import Path

import jsonschema
import pytest

from strata.settings.reference import refresh, schema
from strata.settings.sources import CPP_VARIABLES
from strata.settings.table import FLAGS

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize(
    ("file", "names"),
    [("settings.md", [f"--{name}" for name in FLAGS]), ("cpp-engine.md", CPP_VARIABLES)],
)
def test_the_page_is_not_stale(file, names):
    page = (DOCS / file).read_text(encoding="utf-8")
    assert page == refresh(page), f"run: python -m strata.settings.reference docs/{file}"
    assert all(f"`{name}" in page for name in names)


@pytest.mark.parametrize(
    ("table", "valid"),
    [
        ({"spec": 0, "prefill": "auto", "layer_split": [3], "sampling": {"top_k": 1}}, True),
        ({"gpu": 0, "mtp": True, "strict": True, "kv": "int8"}, True),
        ({"spec": 1}, False),
        ({"pipeline-windows": 3}, False),
        ({"prefil": 3}, False),
    ],
)
def test_schema(table, valid):
    jsonschema.Draft202012Validator.check_schema(schema())
    assert jsonschema.Draft202012Validator(schema()).is_valid(table) == valid
