"""The options of `strata bench`. Its work is imported late, so that `--help` stays quick."""

from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from strata.bench.cases import DECODE_TOKENS, MAX_CONVERSATIONS, Workload, plan_cases
from strata.options import AsJson, finite, require_model, resolve_words
from strata.settings import SettingsError


def bench(
    ctx: typer.Context,
    url: Annotated[str | None, Option(help="Time a running server, and start none.")] = None,
    prompt_tokens: Annotated[
        str, Option(metavar="LIST", help="Prompt lengths to time. 0: none.")
    ] = "4096",
    depth: Annotated[
        str, Option(metavar="LIST", help="Context lengths to time decoding at.")
    ] = "0",
    decode_tokens: Annotated[int, Option(min=0, help="Tokens to decode. 0: none.")] = DECODE_TOKENS,
    repeat_token: Annotated[
        bool, Option("--repeat-token", help="Also time a reply forced to one token: drafts hold.")
    ] = False,
    streams: Annotated[
        str, Option(metavar="LIST", help="Numbers of streams to time together. 0: none.")
    ] = "0",
    stream_prompt: Annotated[int, Option(min=2, help="Prompt tokens of each stream.")] = 512,
    stream_decode: Annotated[
        int, Option(min=4, help="Tokens that each stream decodes.")
    ] = DECODE_TOKENS,
    stall_prompt: Annotated[
        int, Option(min=0, help="Time a stream's longest gap beside a prompt this long. 0: none.")
    ] = 0,
    agents: Annotated[
        int,
        Option(min=0, max=MAX_CONVERSATIONS, help="Growing conversations to replay. 0: none."),
    ] = 0,
    repeats: Annotated[int, Option(min=1, help="Timed runs of each case, after a warm-up.")] = 5,
    greedy: Annotated[bool, Option("--greedy", help="Take the likeliest token.")] = False,
    synthetic: Annotated[
        str | None, Option(metavar="PRESET", help="First write this random-weight model to MODEL.")
    ] = None,
    tiny: Annotated[bool, Option("--tiny", help="Shrink the synthetic model.")] = False,
    router_skew: Annotated[
        float, Option(min=0, callback=finite, help="How unevenly it uses its experts.")
    ] = 0.0,
    as_json: AsJson = False,
) -> None:
    """Time MODEL through the HTTP API."""
    from strata.bench import measure, results
    from strata.bench.client import BenchError

    config, console = resolve_words(ctx), Console(stderr=True)
    cases = plan_cases(
        prompt_tokens=prompt_tokens,
        depths=depth,
        decode_tokens=decode_tokens,
        repeat_token=repeat_token,
        streams=streams,
        stream_prompt=stream_prompt,
        stream_decode=stream_decode,
        stall_prompt=stall_prompt,
        agents=agents,
    )
    workload = Workload(cases, repeats=repeats, greedy=greedy)
    if not synthetic and (tiny or router_skew):
        raise SettingsError("--tiny and --router-skew need --synthetic")
    if url and synthetic:
        raise SettingsError("--url times a running server, so --synthetic would do nothing")
    if url:
        result = measure.time_running(url, config, workload, console)
    else:
        model = require_model(config)
        if synthetic:
            from strata.bench.model_file import provide_synthetic

            provide_synthetic(model, synthetic, tiny, router_skew, console)
        result = measure.time_launched(ctx.args, config, workload, console)
    if as_json:
        print(results.to_json(result))
    elif result.cases:
        results.print_table(result, Console())
    if result.faults:
        raise BenchError("\n".join(result.faults))
