"""The rules for windows, batches and drafts: see `rules`. Each may lead to the ones after it."""

from strata.settings.draft import Draft
from strata.settings.kinds import AUTO

_DRAFT_FLAGS_OFF = {
    "spec-policy": AUTO,
    "spec-min-p": 0.0,
    "mtp-max-t": 0,
    "suffix-draft": 0,
    "lookup-chain": 0,
    "batch-mtp": False,
}


def fit_windows_to_stages(draft: Draft) -> None:
    """--pipeline-windows is without effect on one stage."""
    is_auto = draft["pipeline-windows"] == AUTO
    if draft.stages == 1:
        draft.settle("pipeline-windows", 0, None if is_auto else "without effect on one stage")
    elif draft.stages and is_auto:
        draft.settle("pipeline-windows", 2)


def fit_groups_to_batch(draft: Draft) -> None:
    """--batch-groups is at most --batch, and --batch-mtp is without effect on one slot."""
    batch, groups = draft["batch"], draft["batch-groups"]
    if batch == AUTO:
        return
    if groups == AUTO:
        if draft.stages:
            draft.settle("batch-groups", min(draft.stages, batch))
    elif groups > batch:
        draft.settle("batch-groups", batch, f"above --batch {batch}")
    if batch == 1:
        draft.drop("batch-mtp", False, "without effect on one slot")


def drop_idle_mtp(draft: Draft) -> None:
    """No MTP block is loaded for a family that has none, or where it could make no draft."""
    settings = draft.settings
    if not settings.spec:
        reason = "without effect under --spec 0"
    elif draft.spec and not draft.spec.delta:
        reason = f"without effect on {draft.spec.family} models, which draft by lookup alone"
    elif not settings.batch_mtp and settings.batch != 1:
        reason = "not loaded under --no-batch-mtp without --batch 1, so no slot holds draft state"
    elif settings.mtp_max_t == 1 and settings.pipeline_windows in (0, 1):
        reason = "without effect under --mtp-max-t 1, which leaves no row for a draft"
    else:
        return
    draft.drop("mtp", None, reason)


def drop_spec_without_drafter(draft: Draft) -> None:
    """--spec is without effect with neither an MTP block nor --suffix-draft."""
    if draft["mtp"] is None and not draft["suffix-draft"]:
        draft.drop("spec", 0, "without effect with no MTP block and --suffix-draft 0")


def drop_draft_flags(draft: Draft) -> None:
    """--spec 0 switches off all other draft settings. --pipeline-windows 2 is then 1."""
    if draft["spec"]:
        return
    for name, off in _DRAFT_FLAGS_OFF.items():
        draft.settle(name, off, "without effect under --spec 0")
    if draft["pipeline-windows"] == 2:
        draft.settle("pipeline-windows", 1, "above 1, and under --spec 0 nothing can guess")


def fit_mtp_flags(draft: Draft) -> None:
    """--mtp-max-t is at most --spec. It and --spec-min-p are without effect with no MTP block."""
    if draft["mtp"] is None:
        draft.drop("spec-min-p", 0.0, "without effect with no MTP block")
        if draft["mtp-max-t"] > 1:  # 1 may be why there is none
            draft.drop("mtp-max-t", 0, "without effect with no MTP block")
    elif draft["mtp-max-t"] > draft["spec"]:
        draft.settle("mtp-max-t", draft["spec"], f"above --spec {draft['spec']}")


RULES = (
    fit_windows_to_stages,
    fit_groups_to_batch,
    drop_idle_mtp,
    drop_spec_without_drafter,
    drop_draft_flags,
    fit_mtp_flags,
)
