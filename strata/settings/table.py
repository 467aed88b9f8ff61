"""The table of settings: each field is a flag, a variable, a config key and a line of help."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from msgspec import Struct, structs

from strata.settings.kinds import (
    AUTO,
    HIDDEN,
    Choice,
    Devices,
    EachStage,
    Folder,
    Gpu,
    Kind,
    Number,
    Numbers,
    Port,
    Secret,
    Split,
    Switch,
    Text,
    Whole,
)

Auto = Literal["auto"]
ByStage = tuple[Any, ...]  # where the stages differ; None for one that the setting does not bear on

SAMPLING = Numbers(
    temperature=Number(0, 100),
    top_k=Whole(0),
    top_p=Number(0, 1),
    min_p=Number(0, 1),
    presence_penalty=Number(-2, 2),
    frequency_penalty=Number(-2, 2),
    repetition_penalty=Number(0.01, 100),
    seed=Whole(-1),
)


@dataclass(frozen=True)
class Flag:
    kind: Kind
    help: str
    alias: str | None = None
    blank: Any = AUTO  # the value that leaves the choice to the engine
    fingerprinted: bool = True  # False: it bears on neither the answers nor their speed
    # These two are taken from the field.
    name: str = ""
    default: Any = None

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    def public(self, value: Any) -> Any:
        """The value as a log or a client may see it."""
        return HIDDEN if isinstance(self.kind, Secret) and value is not None else value


class Settings(Struct, frozen=True, kw_only=True):
    """The effective values. One that is still to be settled is "auto"."""

    model: Annotated[
        str | None,
        Flag(Text(), "MODEL: a Hugging Face repo or repo:QUANT, a checkpoint folder or a GGUF."),
    ] = None
    native: Annotated[
        str | None,
        Flag(Text(), "Another way to name MODEL. It wins over the others.", fingerprinted=False),
    ] = None
    pack: Annotated[
        str | None,
        Flag(Text(), "Another way to name MODEL.", fingerprinted=False),
    ] = None
    config: Annotated[
        str | None,
        Flag(Text(), "A TOML file of these names, or the C++ engine's JSON.", fingerprinted=False),
    ] = None
    strict: Annotated[
        bool,
        Flag(Switch(), "Exit with code 2 rather than adjust a value.", fingerprinted=False),
    ] = False

    # The server
    host: Annotated[
        str,
        Flag(Text(), "Address to listen on. All but loopback need --api-key.", fingerprinted=False),
    ] = "127.0.0.1"
    port: Annotated[
        int,
        Flag(Port(0, 65535), "Port to listen on. 0: any free one.", blank=0, fingerprinted=False),
    ] = 8080
    api_key: Annotated[
        str | None,
        Flag(Secret(), "The key that clients must send. It is never shown.", fingerprinted=False),
    ] = None
    allow_unauthenticated: Annotated[
        bool,
        Flag(Switch(), "Listen beyond loopback without --api-key.", fingerprinted=False),
    ] = False
    model_name: Annotated[
        str | None,
        Flag(Text(), "The name in replies, if not MODEL's own.", blank=None, fingerprinted=False),
    ] = None
    sampling: Annotated[
        Mapping[str, Any],
        Flag(SAMPLING, "Defaults for requests, in place of the model's own."),
    ] = {}

    # Stages and memory
    devices: Annotated[
        tuple[str, ...] | Auto,
        Flag(Devices(), "One device a stage. auto: the GPUs, else one CPU stage.", alias="gpu"),
    ] = AUTO
    layer_split: Annotated[
        tuple[int, ...] | Auto,
        Flag(Split(), "First layer of each later stage. auto: from free memory and speed."),
    ] = AUTO
    nodes: Annotated[
        int | Auto,
        Flag(
            Whole(1, auto=True),
            "Nodes of a Ray cluster that the stages are spread over. auto: as few as hold them.",
        ),
    ] = AUTO
    ray_address: Annotated[
        str | None,
        Flag(
            Text(),
            "The Ray cluster to join: its head's HOST:PORT, or auto to find it. local: a private "
            "Ray, which is the default outside a Ray job.",
            blank=None,
            fingerprinted=False,
        ),
    ] = None
    max_context: Annotated[int | Auto, Flag(Whole(16, auto=True), "Longest sequence.")] = AUTO
    prefill: Annotated[int | Auto, Flag(Whole(1, auto=True), "Prompt chunk in tokens.")] = AUTO
    dtype: Annotated[
        str,
        Flag(
            Choice(AUTO, "float16", "bfloat16", "float32"),
            "Activation precision. auto and bfloat16 run as float16: residuals are float32, KV is "
            "float16, and matrix inputs may be rounded to float16 or to 8-bit blocks. float32 "
            "rounds nothing, for exact comparisons.",
        ),
    ] = AUTO
    kv: Annotated[
        str,
        Flag(Choice(AUTO, "fp16", "int8"), "KV precision. It is float32 under --dtype float32."),
    ] = AUTO
    vram_reserve_mib: Annotated[int, Flag(Whole(0), "VRAM left free on each card.")] = 512
    vram_limit_mib: Annotated[
        int | None, Flag(Whole(1), "The most VRAM that one stage may use, all included.")
    ] = None
    ram_limit_mib: Annotated[
        int | None, Flag(Whole(1), "The most RAM that the memory plan may count on.")
    ] = None
    pool_workers: Annotated[
        int | Auto | ByStage, Flag(Whole(1, auto=True), "CPU threads for each stage.")
    ] = AUTO
    ple_row_cache: Annotated[
        int | Auto,
        Flag(Whole(0, auto=True), "N-gram table rows kept in RAM. The table stays on disk."),
    ] = AUTO

    # Scheduling
    pipeline_windows: Annotated[
        int | Auto,
        Flag(
            Whole(0, 2, auto=True),
            "0: stages take turns. 1: prompt chunks overlap. 2: decode windows too. "
            "auto: the most that has an effect.",
        ),
    ] = AUTO
    batch: Annotated[
        int | Auto,
        Flag(Whole(1, 256, auto=True), "Conversations decoded together. auto: from free memory."),
    ] = AUTO
    batch_groups: Annotated[
        int | Auto,
        Flag(
            Whole(1, auto=True),
            "Groups of slots that move through the stages side by side. auto: one a stage.",
        ),
    ] = AUTO
    prompt_cache: Annotated[
        int | Auto,
        Flag(Whole(0, auto=True), "Checkpoints kept for prefix reuse. 0: off. auto: up to 32."),
    ] = AUTO

    # Drafts
    spec: Annotated[
        int,
        Flag(Whole(2, 8, zero=True), "Rows in a window, one more than the drafts. 0: no drafts."),
    ] = 4
    spec_policy: Annotated[
        str,
        Flag(Choice(AUTO, "always"), "always: draft every row and make every guess, at any cost."),
    ] = AUTO
    spec_min_p: Annotated[
        float, Flag(Number(0, 1), "Stop drafting below this probability from the MTP block.")
    ] = 0.0
    mtp: Annotated[
        str | None,
        Flag(
            Text(bare=AUTO),
            "File or folder with the MTP block, for a model that lacks it. "
            "Absent or bare: found beside the model, or fetched with it.",
        ),
    ] = AUTO
    mtp_max_t: Annotated[
        int, Flag(Whole(0, 8), "Row limit for MTP windows alone. 0 follows --spec.")
    ] = 0
    suffix_draft: Annotated[
        int, Flag(Whole(0), "Draft by copying earlier text: the shortest match. 0: off.")
    ] = 3
    lookup_chain: Annotated[
        int, Flag(Whole(0, 7), "Copied tokens after the other drafts, on top of --spec's rows.")
    ] = 3
    batch_mtp: Annotated[
        bool,
        Flag(
            Switch(),
            "Drafts for every slot in a batch. Off: only a lone conversation drafts, by lookup.",
        ),
    ] = True

    # Experts
    expert_cache: Annotated[
        int | Auto | ByStage | None,
        Flag(
            Whole(0, auto=True),
            "Experts held on each stage's device, over all its layers. "
            "auto: all if they fit, else as many as do.",
        ),
    ] = AUTO
    pcie_frac: Annotated[
        float | Auto | ByStage | None,
        Flag(
            Number(0, 1, auto=True),
            "Share of missed experts that the GPU fetches; the CPU computes the rest. "
            "auto: by each stage's measured rates.",
        ),
    ] = AUTO
    pcie_rate: Annotated[
        float | Auto | ByStage | None,
        Flag(
            EachStage(0.1, 1000, auto=True),
            "GB/s of the stages' links: one value, or one a stage. auto: measured.",
            fingerprinted=False,  # it acts through --pcie-frac alone
        ),
    ] = AUTO
    resident_experts: Annotated[
        bool,
        Flag(
            Switch(),
            "Locked RAM holds only the experts that no GPU holds. Chosen when RAM cannot hold all.",
        ),
    ] = False
    mmap_experts: Annotated[
        bool | ByStage,
        Flag(
            Switch(),
            "Experts stay in the file, read through the page cache. "
            "Chosen when RAM is too small for --resident-experts.",
        ),
    ] = False
    adapt_every: Annotated[
        int | Auto | ByStage | None,
        Flag(
            Whole(0, 1_000_000, auto=True),
            "Windows between updates of the expert cache. 0 freezes it. "
            "auto: 1, or 8 at --pcie-frac 0.",
        ),
    ] = AUTO
    adapt_async: Annotated[
        int | None, Flag(Whole(0, 1), "1: update the expert cache without blocking a window.")
    ] = 1
    expert_profile: Annotated[
        str | None,
        Flag(
            Folder(),
            "Folder that keeps what the expert cache learns, for the next start. "
            "auto: one for each model, in the user's cache directory.",
            fingerprinted=False,
        ),
    ] = AUTO
    expert_cache_device1: Annotated[
        int | Auto,
        Flag(
            Whole(0, auto=True),
            "Experts held by a helper GPU that runs no layers, for all stages together. "
            "0: no helper. auto: as many as fit.",
        ),
    ] = 0
    helper_device: Annotated[
        str | None,
        Flag(Gpu(), "The helper's GPU, which may be a stage's too. auto: the last one to spare."),
    ] = AUTO
    remote_expert_opt: Annotated[
        bool,
        Flag(
            Switch(),
            "The helper holds no duplicates, adapts and returns one sum a token. "
            "Always on with a helper.",
        ),
    ] = False

    vision: Annotated[
        str,
        Flag(
            Choice(AUTO, "gpu", "cpu", "off", bare=AUTO),
            "Where images are encoded, if the model has a vision tower. "
            "auto: on the first stage's GPU, unless that memory is better spent on the model.",
        ),
    ] = AUTO

    def __repr__(self) -> str:
        values = (f"{f.field}={f.public(getattr(self, f.field))!r}" for f in FLAGS.values())
        return f"Settings({', '.join(values)})"


def _flags() -> dict[str, Flag]:
    defaults = Settings()
    flags = (
        replace(
            field.type.__metadata__[0],
            name=field.name.replace("_", "-"),
            default=getattr(defaults, field.name),
        )
        for field in structs.fields(Settings)
    )
    return {flag.name: flag for flag in flags}


FLAGS = _flags()
SPELLINGS = FLAGS | {flag.alias: flag for flag in FLAGS.values() if flag.alias}
