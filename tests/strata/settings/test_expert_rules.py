from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strata.settings import SettingsError, resolve

GIVEN = (
    "--expert-cache 9",
    "--pcie-frac 0.5",
    "--pcie-rate 6",
    "--resident-experts",
    "--mmap-experts",
    "--adapt-every 0",
    "--adapt-async 0",
    "--adapt-async 1",
    "--expert-profile here",
    "--expert-cache-device1 9",
)
DENSE = SimpleNamespace(family="test", layers=4, context=64, moe=None, delta=None, ngram=None)


def config_of(line):
    return resolve(line.split(), {})


def lines(config):
    return [str(change) for change in config.adjustments]


@pytest.mark.parametrize("flag", GIVEN)
def test_a_flag_says_when_it_is_without_effect(flag):
    config = config_of(flag)
    assert not config.adjustments
    fits = "without effect when every expert is on its device"
    for idle, reason in (
        (config.settle("devices", ("cpu",)), "without effect when no stage is on a GPU"),
        (config.for_model(DENSE), "without effect on a model with no routed experts"),
        (config.settle("expert-cache", None, fits), fits),
    ):
        (line,) = lines(idle)
        assert line.startswith(f"{flag} is {reason}, using ")


@pytest.mark.parametrize(
    ("others", "line", "used"),
    [
        ("--resident-experts", "--mmap-experts is overruled by --resident-experts", "off"),
        ("--mmap-experts", "--pcie-frac 0.5 is not possible with experts that are not pinned", "0"),
        ("--dtype float32 --mmap-experts", "--pcie-frac 0 is not possible on the portable", "1"),
        ("--pcie-frac 1", "--pcie-rate 6 is without effect unless", "none"),
        ("--devices 0,1", "--pcie-rate 6,6,6 is not one value for each of 2", "auto"),
        ("", "--pcie-rate 0,auto is below the minimum 0.1", "0.1,auto"),
        ("--adapt-every 0", "--adapt-async 1 is without effect under --adapt-every 0", "none"),
        ("", "--remote-expert-opt is without effect with no helper", "off"),
        ("", "--helper-device cuda:1 is without effect with no helper", "none"),
        ("--pcie-frac 1", "--expert-cache-device1 auto is without effect when the stages", "0"),
        ("--dtype float32", "--expert-cache-device1 9 is not possible under --dtype", "0"),
    ],
)
def test_each_rule_gives_one_line(others, line, used):
    (said,) = lines(config_of(f"{others} {line.partition(' is ')[0]}"))
    assert said.startswith(line) and said.endswith(f", using {used}")


def test_a_rate_is_a_number():
    with pytest.raises(SettingsError, match="--pcie-rate needs a number or auto, not '6,x4'"):
        config_of("--pcie-rate 6,x4")


def test_the_other_engine_s_profile_gets_a_notice(tmp_path):
    (tmp_path / "profile").touch()
    for name in (tmp_path / "profile", "data/absent.bin"):
        config = config_of(f"--expert-profile {name} --strict")
        assert config.settings.expert_profile == "auto" and "are not read" in config.notices[0]
    assert config_of(f"--expert-profile {tmp_path}").settings.expert_profile == str(tmp_path)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.sampled_from([*GIVEN, "--dtype float32", "--gpu cpu", "--pcie-rate 1,2"])))
def test_the_rules_come_to_rest_in_one_run(flags):
    config = config_of(" ".join(flags))
    assert config.settle("port", 8080) == config
