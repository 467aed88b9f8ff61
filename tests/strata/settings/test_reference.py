from pathlib import Path

import jsonschema
import pytest

from strata.settings.reference import refresh, schema
from strata.settings.sources import CPP_VARIABLES
from strata.settings.table import FLAGS

PAGE = Path(__file__).parents[3] / "docs" / "settings.md"


def test_the_page_is_not_stale():
    page = PAGE.read_text(encoding="utf-8")
    assert page == refresh(page), "run: python -m strata.settings.reference docs/settings.md"
    assert all(f"`--{name}" in page for name in FLAGS)
    assert all(f"`{name}`" in page for name in CPP_VARIABLES)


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
