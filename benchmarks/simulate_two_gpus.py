"""Predicts what two GPUs give, by running the real scheduler on a simulated clock.

    python benchmarks/simulate_two_gpus.py --window-ms 2 --row-ms 0.4 --draft-step-ms 0.2 \\
        --prompt-row-us 50 --link-ms 0.08 --acceptance 0.75

Times are those of one stage, which holds half the layers. Nothing here touches a GPU: the result
is as good as the times and the acceptance that it is given.
"""

from __future__ import annotations

import argparse
import math
from random import Random

from msgspec.structs import replace
from rich.console import Console
from rich.table import Table

from stages.messages import (
    MAX_STEP_ROWS,
    Capacity,
    Draft,
    Sample,
    Sampling,
    Segment,
    Verdict,
    Window,
)
from strata.driver.pages import pages_for
from strata.driver.policy import Policy
from strata.driver.protocol import Job
from strata.driver.simulation import Simulation, StageTimes

STAGES = 2
REPLY_TOKENS, WARM_UP_TOKENS, BATCH_REPLY_TOKENS = 20_000, 500, 1000
WRONG = -1


class Model:
    """The right token at a position is the position's number.

    Each position has its own chance of being drafted rightly, and the drafter knows it. The chances
    follow a beta distribution, mostly near 0 or 1, whose mean is `acceptance`. A position's outcome
    is drawn once, so that all settings meet the same text.
    """

    def __init__(self, acceptance: float, positions: int) -> None:
        random, self._drafts = Random(0), []
        for position in range(positions):
            chance = acceptance
            if 0 < acceptance < 1:
                chance = random.betavariate(2 * acceptance, 2 * (1 - acceptance))
            token = position if random.random() < chance else WRONG
            self._drafts.append(Draft(token, math.log(max(chance, 1e-6))))
        self._verified: dict[int, int] = {}  # for each slot, its rows that are right

    def __call__(self, window: Window) -> Verdict:
        samples = [self._samples(segment) for segment in window.segments]
        drafts = [
            self._drafts[own[-1].token + 1 : own[-1].token + 1 + segment.drafts] if own else []
            for segment, own in zip(window.segments, samples, strict=True)
        ]
        return Verdict(window.serial, samples, [], drafts)

    def _samples(self, segment: Segment) -> list[Sample]:
        right = [*segment.tokens, WRONG].index(WRONG)
        if not right or (segment.guess and self._verified[segment.slot] != segment.start):
            return []
        end = self._verified[segment.slot] = segment.start + right
        return [Sample(token + 1) for token in range(segment.end - segment.outputs, end)]


class Predictor:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._times = StageTimes(
            window=options.window_ms / 1e3,
            extra_row=options.row_ms / 1e3,
            draft_step=options.draft_step_ms / 1e3,
            chunk=options.chunk_ms / 1e3,
            prompt_row=options.prompt_row_us / 1e6,
            link=options.link_ms / 1e3,
        )

    def decode(self, policy: Policy, streams: int) -> tuple[float, str]:
        """Return tokens a second, and how the drafts and guesses fared."""
        tokens = REPLY_TOKENS if streams == 1 else BATCH_REPLY_TOKENS
        simulation = self._simulation(policy, streams, tokens + streams + 1)
        _seconds(simulation, streams, 1, WARM_UP_TOKENS)
        before = simulation.scheduler.describe()
        seconds = _seconds(simulation, streams, 1, tokens)
        after = simulation.scheduler.describe()
        shares = [
            f"{(after[part] - before[part]) / count:.0%} of {label}"
            for part, whole, label in (
                ("accepted_tokens", "drafted_tokens", "drafts"),
                ("held_guesses", "guesses", "guesses"),
            )
            if (count := after[whole] - before[whole])
        ]
        return streams * tokens / seconds, ", ".join(shares)

    def prompt(self, policy: Policy) -> tuple[float, str]:
        tokens = self._options.prompt_tokens
        return tokens / _seconds(self._simulation(policy, 1, tokens + 1), 1, tokens, 1), ""

    def _simulation(self, policy: Policy, slots: int, context: int) -> Simulation:
        capacity = Capacity(
            slots=slots,
            pages=slots * pages_for(context),
            context_tokens=context,
            window_rows=self._options.prefill,
            step_rows=MAX_STEP_ROWS,
            unsettled_rows=policy.unsettled_rows,
            drafts=policy.mtp_drafts,
        )
        return Simulation(capacity, policy, self._times, Model(self._options.acceptance, context))


def _seconds(simulation: Simulation, streams: int, prompt_tokens: int, reply_tokens: int) -> float:
    """Each stream's prompt is one token longer than the last one's, so none moves in step."""
    start = simulation.now
    for id in range(streams):
        prompt = list(range(prompt_tokens + id))
        job = Job(id=id, prompt=prompt, max_tokens=reply_tokens, sampling=Sampling())
        simulation.scheduler.add(job)
    tokens = sum(len(output.samples) for output in simulation.run())
    assert tokens == streams * reply_tokens
    return simulation.now - start


def predict(options: argparse.Namespace) -> Table:
    predictor, plain = Predictor(options), Policy(stages=STAGES)
    drafts = replace(plain, spec_rows=options.spec, mtp_rows=options.spec)
    guesses, streams = replace(drafts, pipeline_windows=2), options.streams
    cases = {
        "One stream": {
            "--spec 0": predictor.decode(plain, 1),
            "--pipeline-windows 0": predictor.decode(drafts, 1),
            "--pipeline-windows 2": predictor.decode(guesses, 1),
        },
        f"{streams} streams": {
            "--batch-groups 1": predictor.decode(drafts, streams),
            "--batch-groups 2": predictor.decode(replace(guesses, groups=STAGES), streams),
        },
        f"Prompt of {options.prompt_tokens:,}": {
            "--pipeline-windows 0": predictor.prompt(plain),
            "--pipeline-windows 1": predictor.prompt(replace(plain, pipeline_windows=1)),
        },
    }
    title = f"SIMULATION of two GPUs, not a measurement; assumed acceptance {options.acceptance}"
    table = Table("Work", "Setting", "Tokens/s", "Gain", "Kept", title=title, box=None)
    for work, results in cases.items():
        previous = None
        for setting, (speed, kept) in results.items():
            gain = f"{speed / previous:.2f}x" if previous else ""
            table.add_row("" if previous else work, setting, f"{speed:,.0f}", gain, kept)
            previous = speed
    return table


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, meaning in {
        "--window-ms": "a window of one row",
        "--row-ms": "each further row of a decode window",
        "--draft-step-ms": "one MTP draft, on the last stage",
        "--prompt-row-us": "each row of a prompt chunk",
        "--link-ms": "one hop between processes; a window makes three",
        "--acceptance": "the chance that a draft is right, if those before it are",
    }.items():
        parser.add_argument(flag, type=float, required=True, help=meaning)
    parser.add_argument("--chunk-ms", type=float, default=0, help="a prompt chunk's fixed time")
    parser.add_argument("--spec", type=int, choices=range(2, 9), default=4)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prefill", type=int, default=4096)
    parser.add_argument("--prompt-tokens", type=int, default=32_000)
    options = parser.parse_args()
    for name, value in vars(options).items():
        may_be_zero = name in {"row_ms", "draft_step_ms", "link_ms", "chunk_ms", "acceptance"}
        most = 1 if name == "acceptance" else 1e6
        if not (0 < value <= most or (may_be_zero and value == 0)):
            parser.error(f"--{name.replace('_', '-')} {value} is out of range")
    Console(width=100).print(predict(options))


if __name__ == "__main__":
    main()
