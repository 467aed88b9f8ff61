"""The rules for the expert cache: see `rules`."""

from strata.settings.draft import Draft
from strata.settings.kinds import AUTO
from strata.settings.table import FLAGS

CACHE_FLAGS_OFF = {
    "expert-cache": None,
    "pcie-frac": None,
    "pcie-rate": None,
    "resident-experts": False,
    "mmap-experts": False,
    "adapt-every": None,
    "adapt-async": None,
    "expert-profile": None,
    "expert-cache-device1": 0,
}
PORTABLE = "not possible on the portable kernels, which fetch every miss"
UNPINNED = "not possible with experts that are not pinned, whose misses the CPU computes"


def _switch_off(draft: Draft, name: str, reason: str) -> None:
    """An "auto" that nobody gave goes without a word."""
    is_said = draft.given(name) or FLAGS[name].default != AUTO
    draft.settle(name, CACHE_FLAGS_OFF[name], reason if is_said else None)


def drop_cache_flags(draft: Draft) -> None:
    """The expert cache's settings are without effect with no experts, no GPU, or room for all."""
    if draft.spec and not draft.spec.moe:
        reason = "without effect on a model with no routed experts"
    elif set(draft.settings.devices) == {"cpu"}:
        reason = "without effect when no stage is on a GPU"
    elif draft["expert-cache"] is None:
        reason = "without effect when every expert is on its device"
    else:
        return
    for name in CACHE_FLAGS_OFF:
        _switch_off(draft, name, reason)


def choose_low_ram_mode(draft: Draft) -> None:
    """--resident-experts overrules --mmap-experts."""
    if draft["resident-experts"]:
        draft.settle("mmap-experts", False, "overruled by --resident-experts")


def fit_share_to_mode(draft: Draft) -> None:
    """--pcie-frac is 1 on the portable kernels (--dtype float32), else 0 in the low-RAM modes."""
    if draft["pcie-frac"] is None or draft.loaded:
        return
    is_auto = draft.requests["pcie-frac"].value == AUTO
    if draft["dtype"] == "float32":
        draft.settle("pcie-frac", 1.0, None if is_auto else PORTABLE)
    elif draft["resident-experts"] or draft["mmap-experts"]:
        draft.settle("pcie-frac", 0.0, None if is_auto else UNPINNED)


def fit_helper(draft: Draft) -> None:
    """A helper GPU needs --pcie-frac below 1. Its other flags are without effect with no helper."""
    if draft["dtype"] == "float32":
        reason = "not possible under --dtype float32, since the CPU threads beside a helper round"
        draft.drop("expert-cache-device1", 0, reason)
    elif draft["pcie-frac"] == 1:
        draft.drop("expert-cache-device1", 0, "without effect when the stages fetch every miss")
    if not draft["expert-cache-device1"]:
        reason = "without effect with no helper"
        draft.drop("remote-expert-opt", False, reason)
        draft.settle("helper-device", None, reason if draft.given("helper-device") else None)


def fit_link_rates(draft: Draft) -> None:
    """--pcie-rate has one value, or one a stage. It only bears on --pcie-frac auto."""
    rates = draft["pcie-rate"]
    if draft.loaded:
        return
    if draft["pcie-frac"] != AUTO:
        _switch_off(draft, "pcie-rate", "without effect unless --pcie-frac is chosen by the rates")
    elif isinstance(rates, tuple) and draft.stages not in (None, len(rates)):
        draft.settle("pcie-rate", AUTO, f"not one value for each of {draft.stages} stage(s)")


def fit_adaptation(draft: Draft) -> None:
    """--adapt-async needs a cache that adapts. Only at --pcie-frac 0 can an update block."""
    share = draft["pcie-frac"]
    shares = share if isinstance(share, tuple) else (share,)
    if draft["adapt-every"] == 0:
        _switch_off(draft, "adapt-async", "without effect under --adapt-every 0")
    elif draft.loaded and 0 not in shares:  # until then, any share may yet turn out to be 0
        reason = "without effect above --pcie-frac 0, where windows update the cache as they run"
        draft.settle("adapt-async", 1, reason)


RULES = (
    drop_cache_flags,
    choose_low_ram_mode,
    fit_share_to_mode,
    fit_helper,
    fit_link_rates,
    fit_adaptation,
)
