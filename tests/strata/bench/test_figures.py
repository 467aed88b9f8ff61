import msgspec
import pytest
from pytest import approx

from strata.bench import figures
from strata.bench.client import BenchError, ExpertCache, Reply, Stage, Timings


def reply(*arrivals, sent=0.0):
    return Reply(sent, list(arrivals), Timings())


def test_a_prompt():
    prompt = figures.of_prompt(Reply(10.0, [10.5], Timings(300, 110)), 100)
    assert (prompt.tokens_per_second, prompt.server_tokens_per_second) == (200, 300)


def test_a_decode_is_timed_by_the_window():
    timings = Timings(draft_n=6, draft_n_accepted=2, guess_n=1)
    drafted = Reply(10.0, [10.5, 10.51, 10.51, 10.51, 10.52], timings)
    before = [Stage("cpu", 50, 10, 1.0, "a"), Stage("cpu", 50, 10, 2.0, "b")]
    after = [Stage("cpu", 62, 13, 1.012, "a"), Stage("cpu", 62, 13, 2.010, "b", skipped_windows=1)]
    decode = figures.of_decode(drafted, figures.per_window(0.02, before, after))
    assert (decode.tokens_per_second, decode.first_token_ms) == approx((200, 500))
    assert (decode.window_ms, decode.stages_ms, decode.outside_ms) == approx((10, 9, 1))
    assert (decode.window_rows, decode.accepted_drafts, decode.drafts) == (4, 2, 6)
    assert (decode.held_guesses, decode.guesses) == (0, 1)
    assert "outside_ms" not in figures.per_window(0.01, before, after)  # the windows overlapped
    with pytest.raises(BenchError, match="no stage counted it"):
        figures.of_decode(drafted, figures.per_window(0.02, before, before))


def test_the_hit_rate_is_of_the_uses_between_two_counts():
    def stages(*counts):
        layer = dict(zip(("hits", "fetches", "cpu_misses"), counts, strict=True))
        cache = msgspec.convert({"layers": [layer] * 2}, ExpertCache)
        return [Stage("cuda:0", 0, 0, 0, "a", expert_cache=cache), Stage("cpu", 0, 0, 0, "b")]

    assert figures.hit_rate(stages(5, 50, 50), stages(85, 55, 65)) == approx(0.8)
    assert figures.hit_rate(stages(1, 1, 1)[1:], stages(2, 2, 2)[1:]) is None


def test_streams_are_timed_while_all_decode():
    # One is slow while the other's prompt is read, which in turn is quick once it is alone.
    early = reply(1, 5, 9, 10, 11, 12, 13)
    late = reply(9.5, 10.5, 11.5, 12.5, 13.1, 13.2, 14)
    both = figures.of_streams([early, late], {}, least_tokens=3)
    assert (both.tokens_per_second, both.overall_tokens_per_second) == (2, 1)
    assert figures.of_streams([early, late], {}, least_tokens=4) is None
    assert figures.of_streams([reply(1, 2, 3), reply(4, 5, 6)], {}, least_tokens=1) is None


def test_only_gaps_beside_the_prompt_count():
    stream = reply(0, 10, 11, 13, 16, 30)
    assert figures.longest_gap_ms(stream, reply(14, sent=10.5)) == 3000
    assert figures.longest_gap_ms(stream, reply(12, sent=9)) == 10_000
    with pytest.raises(BenchError, match="filled the context"):
        figures.longest_gap_ms(stream, reply(31, sent=10))
