"""Who gets the memory that the weights leave: each size grows in its turn, as far as it fits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable

from stages.messages import PAGE_TOKENS
from stages.probe import Memory
from strata.cluster.fitter import Fitter, Sizes
from strata.driver.pages import pages_for
from strata.settings import Settings

Fits = Callable[[Sizes], bool]

MIN_CONTEXT, ROOMY_CONTEXT, USEFUL_CONTEXT = 256, 8192, 32_768
MIN_PREFILL, CPU_PREFILL, GPU_PREFILL = 64, 512, 4096
LEAN_SLOTS, FEW_SLOTS, CPU_SLOTS, GPU_SLOTS, MAX_SLOTS = 2, 4, 8, 32, 256
AMPLE_PAGES = pages_for(1 << 20)
AUTO_PREFIXES = 32
MAX_CHECKPOINTS = 1 << 16  # on the devices, and again in RAM; it only bounds the search
# With a CPU stage, one context takes at most one part in so many of RAM, and so does all state.
CPU_CONTEXT_SHARE, CPU_STATE_SHARE = 16, 8
_STEPS = {"context": PAGE_TOKENS, "rows": 64}


def largest(fits: Callable[[int], bool], least: int, most: int, step: int) -> int:
    """Return `most` if it fits, else the largest multiple of `step` that does, else `least`."""
    if fits(most):
        return most
    sizes = range(least - least % step + step, most, step)
    count = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[count - 1] if count else least


def resized(sizes: Sizes, name: str, size: int) -> Sizes:
    """A longer chunk needs a context to match."""
    sizes = sizes._replace(**{name: size})
    return sizes._replace(context=max(sizes.context, sizes.rows))


def grown(sizes: Sizes, fits: Fits, name: str, most: int) -> Sizes:
    least = getattr(sizes, name)
    if most <= least:
        return sizes
    size = largest(lambda n: fits(resized(sizes, name, n)), least, most, _STEPS.get(name, 1))
    return resized(sizes, name, size)


def wanted_sizes(settings: Settings, fitter: Fitter, model_context: int, ram: Memory) -> Sizes:
    """Return what the user gave, and for the rest what is worth having. Pages follow later."""
    on_cpu = "cpu" in settings.devices
    rows = (
        (CPU_PREFILL if on_cpu else GPU_PREFILL) if settings.prefill == "auto" else settings.prefill
    )
    context = model_context if settings.max_context == "auto" else settings.max_context
    if on_cpu and settings.max_context == "auto":
        share, least = ram.total_bytes // CPU_CONTEXT_SHARE, min(max(rows, ROOMY_CONTEXT), context)
        context = largest(lambda n: fitter.state_bytes(Sizes(n, 1)) <= share, least, context, 1024)
    slots = _given_slots(settings)
    if settings.batch == "auto":
        slots = max(slots, CPU_SLOTS if on_cpu else GPU_SLOTS)
    # Where all state lies in pages, a prefix needs no checkpoint.
    checkpoints = wanted_prefixes(settings) if fitter.parked_bytes(checkpoints=1) else 0
    return Sizes(context, min(rows, context), slots, 0, min(checkpoints, MAX_CHECKPOINTS))


def lean_sizes(settings: Settings, wanted: Sizes) -> Sizes:
    """Return what is worth having beside an expert cache, to which every spare byte is speed."""
    context, slots = wanted.context, wanted.slots
    if settings.max_context == "auto":
        context = min(context, max(USEFUL_CONTEXT, wanted.rows))
    if settings.batch == "auto":
        slots = max(LEAN_SLOTS, _given_slots(settings))
    return Sizes(context, wanted.rows, slots)


def useful_sizes(wanted: Sizes, given: Sizes) -> Sizes:
    """Return the least sizes for which it is worth keeping every expert on the devices."""
    return given._replace(
        context=max(given.context, min(USEFUL_CONTEXT, wanted.context)),
        rows=max(given.rows, min(CPU_PREFILL, wanted.rows)),
    )


def wanted_prefixes(settings: Settings) -> int:
    return AUTO_PREFIXES if settings.prompt_cache == "auto" else settings.prompt_cache


def least_sizes(wanted: Sizes) -> Sizes:
    return Sizes(min(MIN_CONTEXT, wanted.context), min(MIN_PREFILL, wanted.rows))


def given_sizes(settings: Settings, wanted: Sizes) -> Sizes:
    """Return the least sizes that honour all that the user gave."""
    sizes = least_sizes(wanted)._replace(slots=_given_slots(settings))
    if settings.max_context != "auto":
        sizes = resized(sizes, "context", wanted.context)
    return sizes if settings.prefill == "auto" else resized(sizes, "rows", wanted.rows)


def _given_slots(settings: Settings) -> int:
    if settings.batch != "auto":
        return settings.batch
    return 1 if settings.batch_groups == "auto" else min(settings.batch_groups, MAX_SLOTS)


def needed_sizes(fitter: Fitter, wanted: Sizes, given: Sizes) -> Sizes:
    """Return the sizes that are worth a slower split."""
    fits = fitter.fits
    sizes = grown(least_sizes(wanted), fits, "context", given.context)
    sizes = grown(sizes, fits, "rows", given.rows)
    # A count that must be lowered in any case does not get to crowd out the context first.
    for name in ("slots", "checkpoints"):
        if fits(whole := resized(sizes, name, getattr(given, name))):
            sizes = whole
    for name, most in (
        ("context", ROOMY_CONTEXT),
        ("rows", CPU_PREFILL),
        ("context", USEFUL_CONTEXT),
        ("slots", max(FEW_SLOTS, given.slots)),
    ):
        sizes = grown(sizes, fits, name, min(most, getattr(wanted, name)))
    sizes = grown(sizes, fitter.clears_floor, "rows", wanted.rows)
    return grown(sizes, fits, "context", wanted.context)


def ample_sizes(fits: Fits, wanted: Sizes, sizes: Sizes) -> Sizes:
    sizes = grown(sizes, fits, "slots", wanted.slots)
    sizes = grown(sizes, fits, "pages", min(sizes.slots * pages_for(sizes.context), AMPLE_PAGES))
    return grown(sizes, fits, "checkpoints", wanted.checkpoints)
