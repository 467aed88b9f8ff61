"""Three reports from users of the C++ engine, of flags that did not do as they were told."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from stages.probe import Hardware, Memory
from stages.runner import Runner
from stages.weights.checkpoint import open_checkpoint
from strata.cluster.devices import place_stages
from strata.cluster.engine import stage_plans
from strata.cluster.fitter import Device
from strata.cluster.mtp import find_mtp
from strata.cluster.plan import make_plan
from strata.settings import resolve
from tests.support.cli import strata
from tests.support.engine import serve


@pytest.fixture(scope="module")
def model(random_checkpoint):
    return random_checkpoint("qwen3_5_moe")


def report(model, flags):
    code, out, _ = strata("config", model, "--json", "--devices", "cpu,cpu", *flags.split())
    assert code == 0
    return json.loads(out)


@pytest.mark.parametrize(
    ("name", "asked", "used", "reason"),
    [
        ("pipeline-windows", 3, 2, "above the maximum 2"),
        ("lookup-chain", 8, 7, "above the maximum 7"),
        ("suffix-draft", -1, 0, "below the minimum 0"),
        ("mtp-max-t", 6, 4, "above --spec 4"),
        ("prompt-cache", -1, 0, "below the minimum 0"),
    ],
)
def test_a_clamp_is_said_and_makes_no_new_arm_of_a_sweep(model, name, asked, used, reason):
    clamped, plain = (report(model, f"--{name} {value}") for value in (asked, used))
    entry = {"requested": asked, "effective": used, "source": "argv", "reason": reason}
    assert clamped["settings"][name] == entry
    assert plain["settings"][name]["reason"] is None
    assert clamped["fingerprint"] == plain["fingerprint"]
    line = f"--{name} {asked} is {reason}, using {used}"
    assert line in strata("config", model, f"--{name}", asked).out.splitlines()
    code, _, err = strata("config", model, f"--{name}", asked, "--strict")
    assert code == 2 and line in err


def test_expert_flags_leave_two_windows_on_and_say_that_they_do_nothing(model):
    idle = report(model, "--pipeline-windows 2 --adapt-async 1 --remote-expert-opt --layer-split 2")
    settings = idle["settings"]
    assert settings["pipeline-windows"]["effective"] == 2
    reasons = {name for name, entry in settings.items() if entry["reason"]}
    assert reasons == {"adapt-async", "remote-expert-opt"}
    assert idle["fingerprint"] == report(model, "--layer-split 2")["fingerprint"]


def test_twenty_slots_in_two_groups_all_draft(model):
    def complete(seed):
        # The noise that drafter and verifier share outweighs a random model's logits.
        body = {"prompt": [seed + 1] * 5, "temperature": 100, "top_k": 0, "seed": seed}
        body |= {"max_tokens": 40, "ignore_eos": True, "return_token_ids": True}
        return server.post("/v1/completions", body)

    flags = "--batch 20 --batch-groups 2 --batch-mtp --spec-policy always --dtype float32 --strict"
    with serve(model, "--devices", "cpu,cpu", *flags.split()) as server:
        with ThreadPoolExecutor(20) as clients:
            replies = list(clients.map(complete, range(20)))
        status = server.get("/v1/stages")
        assert complete(7)["choices"] == replies[7]["choices"]
    assert all(reply["timings"]["draft_n_accepted"] >= 20 for reply in replies)
    first, last = status["stages"]
    assert status["capacity"]["slots"] == 20
    assert [windows > 0 for windows in status["driver"]["windows_by_group"]] == [True, True]
    assert first["decode_rows"] > 8 * first["decode_windows"]
    assert first["bytes"]["draft_state"] == 0 < last["bytes"]["draft_state"]


def test_without_batch_mtp_no_slot_holds_draft_state(model):
    def last_stage(flags):
        words = f"{model} --devices cpu,cpu --layer-split 2 --max-context 128 --strict {flags}"
        checkpoint, ram = open_checkpoint(model), Memory(1 << 34, 1 << 34)
        config = resolve(
            [*words.split(), "--dtype", "float32", "--pool-workers", "1"], {}
        ).for_model(checkpoint.spec)
        config, block = find_mtp(config, checkpoint, download=False)
        devices = [Device("cpu", Hardware("", 1), ram)] * 2
        plan = make_plan(checkpoint, block, config, devices, [ram])
        placements = place_stages(["cpu", "cpu"], [], 1)
        held = Runner(stage_plans(checkpoint, plan, placements)[-1], lambda *_: None).describe()
        for use in ("weights", "state", "draft_state", "checkpoints"):
            assert held["bytes"][use] == pytest.approx(getattr(plan.stage_bytes[-1], use), rel=0.01)
        return plan, held["bytes"]

    (_, on), (plan, off) = (last_stage(f"--batch 4 --{no}batch-mtp") for no in ("", "no-"))
    assert off["draft_state"] == 0 < on["draft_state"] and off["weights"] < on["weights"]
    assert not plan.policy.batch_drafts
    assert any("no slot holds draft state" in str(change) for change in plan.config.changes)
