"""The rules that relate the settings. Each docstring is a line of the help and the reference page.

They run in order, and again whenever a value is settled, so a second run must change nothing.
"""

from collections.abc import Callable
from ipaddress import ip_address

from strata.settings import expert_rules, schedule_rules
from strata.settings.draft import Draft
from strata.settings.errors import SettingsError
from strata.settings.kinds import AUTO, as_text
from strata.settings.table import FLAGS


def clamp_to_ranges(draft: Draft) -> None:
    """A number outside its range is moved to the nearest end. --spec 1 holds no draft, so is 0."""
    for name, flag in FLAGS.items():
        if draft[name] is not None:
            draft.settle(name, *flag.kind.clamp(draft[name]))


def choose_precision(draft: Draft) -> None:
    """--dtype auto and bfloat16 run as float16. --dtype float32 makes KV float32 too."""
    if draft.settings.dtype == "bfloat16":
        draft.settle("dtype", "float16", "not a precision that the kernels compute in")
    elif draft.settings.dtype == AUTO:
        draft.settle("dtype", "float16")
    if draft.settings.dtype == "float32":
        draft.settle("kv", "float32", "overruled by --dtype float32")
    elif draft.settings.kv == AUTO:
        draft.settle("kv", "fp16")


def match_split_to_devices(draft: Draft) -> None:
    """--layer-split has one entry fewer than --devices. Anything else is an error."""
    devices, split = draft.settings.devices, draft.settings.layer_split
    if AUTO not in (devices, split) and len(split) + 1 != len(devices):
        raise SettingsError(
            f"--layer-split {as_text(split)} makes {len(split) + 1} stages, "
            f"but --devices {as_text(devices)} has {len(devices)}; name one device a stage"
        )


def match_stages_to_layers(draft: Draft) -> None:
    """Every stage gets at least one of the model's layers. Anything else is an error."""
    if draft.spec is None:
        return
    layers, devices, split = draft.spec.layers, draft.settings.devices, draft.settings.layer_split
    if split != AUTO and split and split[-1] >= layers:
        raise SettingsError(
            f"--layer-split {as_text(split)} does not fit the model's {layers} layers: "
            f"the last stage must start at layer {layers - 1} or before"
        )
    if devices != AUTO and len(devices) > layers:
        raise SettingsError(
            f"--devices makes {len(devices)} stages, but the model has only {layers} layers"
        )


def fit_context(draft: Draft) -> None:
    """--max-context is at most the model's own context, and --prefill at most the context."""
    limit = draft.spec.context if draft.spec else None
    if limit and draft["max-context"] != AUTO and draft["max-context"] > limit:
        draft.settle("max-context", limit, f"above the model's maximum {limit}")
    if draft["max-context"] != AUTO:
        limit = draft["max-context"]
    if limit and draft["prefill"] != AUTO and draft["prefill"] > limit:
        draft.settle("prefill", limit, f"above the context of {limit} tokens")


def fit_row_cache(draft: Draft) -> None:
    """--ple-row-cache is at most the rows of the model's n-gram table, so 0 without a table."""
    if draft.spec is None:
        return
    if draft.spec.ngram is None:
        reason = "without effect on a model with no n-gram table"
        draft.settle("ple-row-cache", 0, reason if draft.given("ple-row-cache") else None)
        return
    rows = sum(draft.spec.ngram.head_sizes)
    if draft["ple-row-cache"] != AUTO and draft["ple-row-cache"] > rows:
        draft.settle("ple-row-cache", rows, f"above the table's {rows} rows")


def drop_vram_bounds(draft: Draft) -> None:
    """--vram-reserve-mib and --vram-limit-mib are without effect when no stage is on a GPU."""
    if set(draft.settings.devices) == {"cpu"}:
        for name, off in (("vram-reserve-mib", 0), ("vram-limit-mib", None)):
            if draft.given(name):
                draft.adjust(name, off, "without effect when no stage is on a GPU")


def keep_vision_with_first_stage(draft: Draft) -> None:
    """--vision gpu means the first stage's GPU, so it is cpu when that stage is on a CPU."""
    if draft.settings.vision == "gpu" and draft.settings.devices[0] == "cpu":
        draft.settle("vision", "cpu", "not possible when the first stage is on a CPU")


def guard_host(draft: Draft) -> None:
    """A --host other than loopback is an error without --api-key or --allow-unauthenticated."""
    settings = draft.settings
    if settings.api_key or is_loopback(settings.host):
        draft.adjust("allow-unauthenticated", False, "without effect on loopback or with a key")
    elif not settings.allow_unauthenticated:
        raise SettingsError(
            f"--host {settings.host} lets other machines in: "
            "give --api-key, or --allow-unauthenticated to serve anyone who can reach it"
        )


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


RULES: tuple[Callable[[Draft], None], ...] = (
    clamp_to_ranges,
    choose_precision,
    match_split_to_devices,
    match_stages_to_layers,
    *schedule_rules.RULES,
    fit_context,
    fit_row_cache,
    drop_vram_bounds,
    keep_vision_with_first_stage,
    *expert_rules.RULES,
    guard_host,
)
