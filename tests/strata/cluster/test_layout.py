import random
from itertools import product
from types import SimpleNamespace

import pytest

from strata.cluster.layout import Offer, ShortageError, lay_out, move
from strata.settings import SettingsError, resolve

SPEC = SimpleNamespace(family="llama", layers=8, context=4096, moe=None, delta=None, ngram=None)


def offers(*gpus, cpus=8):
    """The first node is the launcher's."""
    return [Offer(f"n{n}", f"10.0.0.{n}", g, cpus, g, cpus, n == 0) for n, g in enumerate(gpus)]


def placed(flags, nodes):
    config, groups = lay_out(resolve(["model", *flags.split()], {}).for_model(SPEC), nodes)
    return config, {g.node.id: [s for b in g.bundles for s in b.stages] for g in groups}


@pytest.mark.parametrize(
    ("flags", "gpus", "stages"),
    [
        ("--devices 0,1", (1, 4, 1), {"n1": [0, 1]}),
        ("--devices 0,1", (2, 4), {"n0": [0, 1]}),
        ("--devices 0,1 --nodes 2", (0, 4, 1), {"n2": [0], "n1": [1]}),
        ("--devices 0,1,2,3", (0, 3, 2), {"n2": [0, 1], "n1": [2, 3]}),
        ("--devices 0,1,0", (0, 1, 1), {"n1": [0, 2], "n2": [1]}),
        ("--devices 0,cpu --nodes 2", (0, 1), {"n1": [0], "n0": [1]}),
        ("", (0, 2, 1), {"n1": [0, 1]}),
        ("--nodes 2", (0, 2, 1), {"n2": [0], "n1": [1, 2]}),
        ("--layer-split 2,4", (0, 2, 1), {"n2": [0], "n1": [1, 2]}),
        ("", (0, 0), {"n0": [0]}),
        ("--nodes 2", (0, 0), {"n1": [0], "n0": [1]}),
    ],
)
def test_stages_take_as_few_nodes_as_hold_them(flags, gpus, stages):
    config, found = placed(flags, offers(*gpus))
    assert found == stages and config.settings.nodes == len(stages)


def test_a_layout_is_found_whenever_a_search_of_all_finds_one():
    rng = random.Random(6)
    for _ in range(200):
        gpus, cards = [rng.randint(0, 4) for _ in range(rng.randint(1, 4))], rng.randint(1, 8)
        shares = (each for each in product(*(range(n + 1) for n in gpus)) if sum(each) == cards)
        possible = {sum(map(bool, each)) for each in shares}
        for asked in ("auto", 1, 2, 3):
            flags = f"--devices {','.join(map(str, range(cards)))} --nodes {asked}"
            if (count := min(possible, default=0) if asked == "auto" else asked) not in possible:
                with pytest.raises(ShortageError):
                    placed(flags, offers(*gpus))
                continue
            _, found = placed(flags, offers(*gpus))
            assert len(found) == count
            assert [stage for stages in found.values() for stage in stages] == list(range(cards))
            assert all(len(stages) <= gpus[int(node[1:])] for node, stages in found.items())


def test_nothing_about_the_cards_is_decided_in_silence():
    config, _ = placed("--devices 2,5,2", offers(2))
    assert config.settings.devices == ("cuda:0", "cuda:1", "cuda:0")
    assert "Ray chooses the cards" in str(config.adjustments[-1])
    with pytest.raises(SettingsError, match="Ray chooses the cards"):
        placed("--devices 1 --strict", offers(2))
    assert "3 more free GPU(s)" in placed("", offers(4, 3))[0].notices[-1]


def test_taken_gpus_are_an_error_and_no_reason_to_use_the_cpu():
    with pytest.raises(ShortageError, match=r"need 1 GPU.*0 of 2 GPU\(s\) and 8 of 8 CPU"):
        placed("", [offers(2)[0]._replace(gpus=0)])


def test_a_restart_keeps_its_nodes_or_takes_their_successors():
    home, first, second, spare = offers(0, 1, 1, 1)
    _, groups = lay_out(resolve(["--devices", "0,1"], {}), [home, first, second])
    returned = first._replace(id="new")

    def nodes(*alive):
        return [group.node for group in move(groups, alive)]

    assert nodes(spare, second, first) == [first, second]
    assert nodes(second, spare, returned) == [returned, second]
    assert nodes(home, second, spare) == [spare, second]
    with pytest.raises(ShortageError, match=r"in the place of 10\.0\.0\.1"):
        nodes(home, second)
