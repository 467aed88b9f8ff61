import json

import pytest

from tests.support.cli import strata
from tests.support.planning import MIB, hollow_flash_next

CARDS = "0, GPU-aa11, 24000, 24576, RTX 3090\n1, GPU-bb22, 12000, 12288, RTX 3060, 12 GB"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hollow_flash_next(tmp_path_factory.mktemp("hollow")).path


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """Gives nvidia-smi its answer. Until then there is no such program."""

    def answer(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{text}'")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return answer


def report(model, flags=""):
    code, out, _ = strata("config", model, "--json", *flags.split())
    assert code == 0
    return json.loads(out)


def test_cards_come_from_nvidia_smi(model, smi, monkeypatch):
    smi(CARDS)
    plan = report(model)["plan"]
    totals = [sum(stage["bytes"].values()) for stage in plan["stages"]]
    assert totals == [(24_000 - 512) * MIB, (12_000 - 512) * MIB]
    slots = [stage["expert_cache"]["slots"] for stage in plan["stages"]]
    assert plan["settings"]["expert-cache"]["effective"] == slots
    for visible in ("1", "GPU-bb"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        (stage,) = report(model)["plan"]["stages"]
        assert (stage["device"], stage["device_model"]) == ("cuda:0", "RTX 3060, 12 GB")


def test_without_a_card_the_limit_stands_in(model, smi):
    flags = ("--vram-limit-mib", 24_576, "--ram-limit-mib", 100)
    text = strata("config", model, *flags).out
    assert "cuda:0, which is not here, gets all of --vram-limit-mib" in text
    assert "expert slots " in text and "RAM, 100 MiB available: " in text
    smi("0, GPU-aa11, [N/A], [N/A], GB10")
    body = report(model, "--devices 0")
    assert body["plan"] is None and "give its size in --vram-limit-mib" in body["notices"][0]


def test_a_model_that_does_not_fit_here_is_only_a_notice(model, smi):
    body = report(model, "--vram-limit-mib 1000")
    assert body["plan"] is None and "does not fit in memory" in body["notices"][0]
