from itertools import combinations, groupby, pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from strata.cluster.split import (
    Budget,
    Costs,
    allowed_bytes,
    fastest_split,
    needed_bytes,
    overfull_pool,
)


@st.composite
def problems(draw):
    def numbers(size, most):
        return tuple(draw(st.lists(st.integers(1, most), min_size=size, max_size=size)))

    names = draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=4))
    layers = draw(st.integers(len(names), 9))
    costs = Costs(
        layer_bytes=numbers(layers, 20),
        layer_read_bytes=numbers(layers, 20),
        stage_bytes=numbers(len(names), 10),
        head_read_bytes=draw(st.integers(0, 40)),
    )
    sizes = {name: draw(st.integers(10, 200)) for name in "abc"}
    own, speeds = numbers(len(names), 150), numbers(len(names), 4)
    return costs, [
        Budget(n, sizes[n], 15 + o, s) for n, o, s in zip(names, own, speeds, strict=True)
    ]


def times_if_it_fits(costs, budgets, split):
    bounds = list(pairwise((0, *split, len(costs.layer_bytes))))
    needs = [costs.stage_bytes[i] + sum(costs.layer_bytes[a:b]) for i, (a, b) in enumerate(bounds)]
    for name, group in groupby(zip(budgets, needs, strict=True), lambda p: p[0].memory_name):
        run, sharers = list(group), sum(budget.memory_name == name for budget in budgets)
        if sum(need for _, need in run) * sharers > run[0][0].shared_bytes * len(run):
            return None
        if any(need > budget.own_bytes for budget, need in run):
            return None
    reads = [sum(costs.layer_read_bytes[a:b]) for a, b in bounds]
    reads[-1] += costs.head_read_bytes
    times = (read / b.read_bytes_per_second for read, b in zip(reads, budgets, strict=True))
    return sorted(times, reverse=True)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(problems())
def test_against_trying_every_split(problem):
    costs, budgets = problem
    splits = combinations(range(1, len(costs.layer_bytes)), len(budgets) - 1)
    times = {split: times_if_it_fits(costs, budgets, split) for split in splits}
    for split, fitting in times.items():
        assert (overfull_pool(needed_bytes(costs, split, budgets), budgets) is None) == bool(
            fitting
        )

    chosen = fastest_split(costs, budgets)
    assert times.get(chosen) == min(filter(None, times.values()), default=None)
    if chosen is not None:
        needs = needed_bytes(costs, chosen, budgets)
        allowed = allowed_bytes(needs, budgets)
        assert all(need <= most for need, most in zip(needs, allowed, strict=True))
        assert overfull_pool(allowed, budgets) is None


def test_a_faster_card_takes_more_layers_until_it_is_full():
    costs = Costs(
        layer_bytes=(10,) * 48, layer_read_bytes=(1,) * 48, stage_bytes=(0, 0), head_read_bytes=0
    )
    slow = Budget("cuda:1", 480, 480, 1)
    assert fastest_split(costs, [Budget("cuda:0", 480, 480, 3), slow]) == (36,)
    assert fastest_split(costs, [Budget("cuda:0", 205, 205, 3), slow]) == (20,)
