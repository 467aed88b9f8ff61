"""The options of `strata bench`. Its work is imported late, so that `--help` stays quick."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Option

from strata.bench.cases import (
    DECODE_TOKENS,
    MAX_CONVERSATIONS,
    MODES,
    STREAM_PROMPT_TOKENS,
    Workload,
    plan_cases,
)
from strata.options import AsJson, finite, require_model, resolve_words
from strata.settings import Config, SettingsError

PromptTokens = Annotated[str, Option(metavar="LIST", help="Prompt lengths to time. 0: none.")]
Depths = Annotated[str, Option(metavar="LIST", help="Context lengths to time decoding at.")]
DecodeTokens = Annotated[int, Option(min=0, help="Tokens to decode. 0: none.")]
Prompt = Annotated[str | None, Option(help="Also time decoding after this text.")]
Streams = Annotated[
    str, Option(metavar="LIST", help="Numbers of streams to time together. 0: none.")
]
Greedy = Annotated[bool, Option("--greedy", help="Take the likeliest token.")]

_TABLE_OPTIONS = ("table", "rows", "peer", "repeats", "tiny", "tokenizer", "as_json")
_FILE_OPTIONS = ("synthetic", "tiny", "router_skew", "tokenizer", "write_only")


def bench(
    ctx: typer.Context,
    url: Annotated[str | None, Option(help="Time a running server, and start none.")] = None,
    prompt_tokens: PromptTokens = "4096",
    depth: Depths = "0",
    cache_depth: Annotated[
        bool, Option("--cache-depth", help="Read a depth's prompt once, and then from the cache.")
    ] = False,
    decode_tokens: DecodeTokens = DECODE_TOKENS,
    prompt: Prompt = None,
    modes: Annotated[
        str | None, Option(metavar="LIST", help=f"Also time decoding with: {', '.join(MODES)}.")
    ] = None,
    repeat_token: Annotated[
        bool, Option("--repeat-token", help="Also time a reply forced to one token: drafts hold.")
    ] = False,
    streams: Streams = "0",
    stream_prompt: Annotated[
        int, Option(min=2, help="Prompt tokens of each stream.")
    ] = STREAM_PROMPT_TOKENS,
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
    repeats: Annotated[
        int | None,
        Option(min=1, help="Timed runs of each case, after a warm-up. Default: 5; 3 for --table."),
    ] = None,
    greedy: Greedy = False,
    synthetic: Annotated[
        str | None, Option(metavar="PRESET", help="First write this random-weight model to MODEL.")
    ] = None,
    tiny: Annotated[bool, Option("--tiny", help="Shrink the synthetic model.")] = False,
    router_skew: Annotated[
        float, Option(min=0, callback=finite, help="How unevenly it uses its experts.")
    ] = 0.0,
    tokenizer: Annotated[
        bool, Option("--tokenizer", help="Give it a made-up tokenizer, for text and schemas.")
    ] = False,
    write_only: Annotated[bool, Option("--write-only", help="Write it, and time nothing.")] = False,
    table: Annotated[
        str | None,
        Option(metavar="DIR", help="Time the published table, on synthetic models written here."),
    ] = None,
    rows: Annotated[
        str | None, Option(metavar="LIST", help="Only these of its rows, A to K.")
    ] = None,
    peer: Annotated[
        str | None, Option(metavar="DIR", help="Also time this build of llama.cpp.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Time MODEL through the HTTP API."""
    config, console = resolve_words(ctx), Console(stderr=True)
    if table is not None:
        _allow_only(ctx, _TABLE_OPTIONS, "--table, whose rows are fixed")
        _time_table(ctx, config, console)
        return
    _check_options(ctx)
    cases = plan_cases(
        prompt_tokens=prompt_tokens,
        depths=depth,
        decode_tokens=decode_tokens,
        text=prompt,
        modes=modes,
        repeat_token=repeat_token,
        streams=streams,
        stream_prompt=stream_prompt,
        stream_decode=stream_decode,
        stall_prompt=stall_prompt,
        agents=agents,
    )
    if synthetic:
        from strata.bench.model_file import provide_synthetic

        tokenizer = tokenizer or any(c.kind == "text" or c.mode == "schema" for c in cases)
        model = require_model(config)
        provide_synthetic(model, synthetic, tiny, router_skew, console, tokenizer=tokenizer)
    if not write_only:
        workload = Workload(cases, repeats or 5, greedy, prompt or "", cache_depth)
        _time_workload(ctx, config, workload, console)


def _allow_only(ctx: typer.Context, names: Collection[str], rival: str) -> None:
    for option in ctx.command.params:
        if option.name and option.name not in names and ctx.params[option.name] != option.default:
            raise SettingsError(f"{option.opts[0]} would do nothing beside {rival}")


def _check_options(ctx: typer.Context) -> None:
    given = ctx.params
    if given["rows"] is not None:
        raise SettingsError("--rows needs --table")
    if not given["synthetic"] and any(given[name] for name in _FILE_OPTIONS):
        raise SettingsError("--tiny, --router-skew, --tokenizer and --write-only need --synthetic")
    if given["url"] and given["synthetic"]:
        raise SettingsError("--url times a running server, so --synthetic would do nothing")
    if given["url"] and given["peer"]:
        raise SettingsError("--peer needs the device to itself, so it cannot run beside --url")
    if given["write_only"]:
        _allow_only(ctx, _FILE_OPTIONS, "--write-only")


def _time_table(ctx: typer.Context, config: Config, console: Console) -> None:
    from strata.bench.client import BenchError
    from strata.bench.peer import Peer
    from strata.bench.table import TableRun
    from strata.bench.table_rows import servers_for

    given = ctx.params
    if config.settings.model:
        raise SettingsError("--table writes its own models, so it takes no MODEL")
    servers = servers_for(given["rows"])
    run = TableRun(
        words=ctx.args,
        config=config,
        path=str(Path(given["table"], "synthetic.gguf")),
        repeats=given["repeats"] or 3,
        tiny=given["tiny"],
        tokenizer=given["tokenizer"],
        peer=None if given["peer"] is None else Peer(given["peer"], config),
        console=console,
    )
    run.run(servers, given["as_json"])
    if run.faults:
        raise BenchError("\n".join(run.faults))


def _time_workload(
    ctx: typer.Context, config: Config, workload: Workload, console: Console
) -> None:
    from strata.bench import measure, results
    from strata.bench.client import BenchError
    from strata.bench.peer import Peer
    from strata.hub import locate_model

    given = ctx.params
    if given["url"]:
        result = measure.time_running(given["url"], config, workload, console)
    else:
        model = require_model(config)
        peer = None if given["peer"] is None else Peer(given["peer"], config)
        result = measure.time_launched(ctx.args, config, workload, console)
        if peer:
            peer.add_to(result, str(locate_model(model)), console)
    if given["as_json"]:
        print(results.to_json(result))
    elif result.cases:
        results.print_table(result, Console())
    if result.faults:
        raise BenchError("\n".join(result.faults))
