from random import Random

import numpy as np
import pytest

from strata.driver.lookup import LONG_MATCH, Lookup


def match_at(text, place, most):
    lengths = range(min(place, most) + 1)
    return max(n for n in lengths if text[place - n : place] == text[len(text) - n :])


@pytest.mark.parametrize("shortest", [1, 2, 3, 6, 40])
@pytest.mark.parametrize("vocab", [3, 200_000])
def test_it_copies_what_followed_a_longest_match(shortest, vocab):
    random, most = Random(shortest), max(shortest, LONG_MATCH)
    text = random.choices(range(vocab), k=30)
    while len(text) < 200:
        start = random.randrange(len(text))
        text += [*text[start : start + random.choice([2, 7, 50])], random.randrange(vocab)]
    tokens = text[: random.choice([1, 20])]
    lookup = Lookup(np.array(tokens, np.intc), len(text), shortest)
    while len(tokens) < len(text):
        known = len(tokens)
        whole = text[: known + random.choice([0, 0, 3])]
        copied, length = lookup.copy(tokens, whole[known:], 4)
        matches = {place: match_at(whole, place, most) for place in range(known)}
        longest = max(matches.values())
        assert length == (longest if longest >= shortest else 0) or length == most
        sources = [place for place in range(len(whole)) if match_at(whole, place, most) == length]
        assert copied in ([(whole[place:] * 4)[:4] for place in sources] if length else [[]])
        assert tokens == text[:known]
        tokens += text[known : known + random.randint(1, 4)]


def test_a_match_is_found_at_the_far_end_of_a_long_text():
    tokens = Random(0).choices(range(250_000), k=200_000)
    tokens += tokens[5:10]
    lookup = Lookup(np.array(tokens, np.intc), len(tokens), 3)
    assert lookup.copy(tokens, [], 3) == (tokens[10:13], 5)
