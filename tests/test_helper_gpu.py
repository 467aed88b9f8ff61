"""A helper through `strata serve`: on pretended cards, and on the stages' own real one."""

import sys

import psutil
import pytest

from tests.support.engine import serve
from tests.test_end_to_end import check_with_the_smallest_cache, complete, expert_uses

PRETEND = (sys.executable, "-c", "from tests.support.pretend_gpus import main; main()")


def test_a_helper_is_placed_counted_and_replaced(random_checkpoint):
    flags = "--expert-cache 1 --expert-cache-device1 30 --expert-profile off --spec 0"
    with serve(random_checkpoint("qwen3_5_moe"), *flags.split(), program=PRETEND) as engine:
        tokens = complete(engine, [5, 6, 7], 4)["token_ids"]
        report = engine.get("/v1/stages")
        assert (report["helper"]["device"], report["helper"]["slots"]) == ("cuda:1", 30)
        assert report["helper"]["requests"] and all(expert_uses(report, "helper_hits"))
        assert engine.get("/v1/config")["settings"]["remote-expert-opt"]["effective"]
        assert "helper on cuda:1" in engine.log
        psutil.Process(report["helper"]["pid"]).kill()
        engine.wait_for_log(r"(?s)the engine: the helper \(cuda:1\) was lost.*Serving again")
        assert complete(engine, [5, 6, 7], 4)["token_ids"] == tokens
        assert all(expert_uses(engine.get("/v1/stages"), "helper_hits"))


@pytest.mark.gpu
def test_a_helper_on_the_same_card_keeps_the_answers(shared):
    flags = "--expert-cache-device1", 27, "--helper-device", 0
    report = check_with_the_smallest_cache(shared, *flags)
    assert all(expert_uses(report, "helper_hits"))
    assert all(stage["expert_cache"]["helper"]["swaps"] for stage in report["stages"])
    assert report["helper"]["kernels"] == "triton"
