"""What kernels take and return. Tensors are float32 unless a comment says otherwise."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from stages.weights.formats import Format, Packed
from stages.weights.spec import AttentionSpec, DeltaSpec, MoeSpec, NgramSpec


@dataclass(frozen=True)
class Matrix:
    """A packed matrix, or a stack of them, on the device. The backend arranges `data` (uint8)."""

    format: Format
    shape: tuple[int, ...]
    data: Tensor


type Operand = Tensor  # the input of a product, [rows, width], in the backend's precision


class Residual(NamedTuple):
    """The residual streams, and a block's output that the next kernel has yet to add to them."""

    streams: Tensor  # [rows, streams * width]
    update: Tensor | None = None  # [rows, width]
    inject: Tensor | None = None  # [rows, streams]: stream s gets 2·sigmoid(inject[s] / streams)
    scale: float = 1.0  # on the update

    def take(self, rows: Tensor) -> Residual:
        update, inject = (
            None if part is None else part.index_select(0, rows)
            for part in (self.update, self.inject)
        )
        return Residual(self.streams.index_select(0, rows), update, inject, self.scale)


@dataclass(frozen=True)
class MixWeights:
    """A hyper-connection: blends the normed streams into a block's input."""

    down: Matrix  # [rank, streams * width]
    up: Matrix  # [streams * width, rank]
    inject: Matrix | None  # [streams, streams * width]; the mix before the head has none


@dataclass(frozen=True)
class MlpWeights:
    """A SwiGLU network, or a stack of them."""

    gate: Matrix
    up: Matrix
    down: Matrix


class Demand(NamedTuple):
    """The experts that a window's layer uses: int32, as a list with repeats or as counts."""

    chosen: Tensor | None
    counts: Tensor | None
    decay: float  # on every expert's score
    gain: float  # for each use


class Transit(NamedTuple):
    """How a window's missed experts reach the device."""

    limit: int  # the cache's memory is borrowed from here on
    start: int  # where those go that are not kept
    share: float = 1.0  # that is fetched, the busiest first; the CPU computes the others
    every: int = 0  # windows, in one of which they may take the slots of idler ones; 0: never


# A layer's counters: hits, fetches, misses left to the CPU, windows, and the share's remainder.
WINDOWS, CREDIT, COUNTERS = 3, 4, 6


@dataclass(frozen=True)
class CachedLayer:
    """A layer's part of the expert cache. Tables are int32 [experts]; places count granules."""

    stacks: Sequence[Packed]  # gate, up and down on the host
    pinned: Tensor | None  # the same as uint8 [experts, offsets[-1]], if the GPU can read them
    offsets: tuple[int, ...]  # of an expert's matrices, and its size
    matrices: MlpWeights  # each one's `data` is the cache's memory, from the matrix's offset on
    homes: Tensor  # the place of each expert's slot, or -1
    filled: Tensor  # whether that slot holds it; one that was borrowed does not
    scores: Tensor  # float32
    places: Tensor  # where each expert of the latest demand lies; -1 if the CPU has it
    errands: Tensor  # how many experts are to be fetched, and then which
    counters: Tensor  # int64


class Work(NamedTuple):
    """A step's rows and its pairs' experts and shares, of which the CPU may take some."""

    x: Tensor
    chosen: Tensor
    shares: Tensor


# A mailbox's words. Those that the GPU writes and those that the CPU writes lie a cache line apart.
ASKED, LAYER, ROWS, ANSWERED, BUSY, GAVE_UP = 0, 1, 2, 16, 32, 48


class Mailbox(NamedTuple):
    """Pinned RAM between a GPU and its CPU pool. A request stands until ANSWERED equals ASKED."""

    words: Tensor  # int32
    x: Tensor
    chosen: Tensor  # int32 [rows, used]; -1 where the GPU has the expert
    shares: Tensor
    out: Tensor
    pending: Tensor  # int32, on the device: whether this layer asked, and the latest serial


class Locate(Protocol):
    def __call__(
        self, rows: int, chosen: Tensor | None, counts: Tensor | None, work: Work | None = None
    ) -> Tensor:
        """Bring in a `Demand`'s experts and return `places`. Only `work` can go to the CPU.

        On a GPU, up to `STEP_ROWS` rows always bring `work`. Its routing may be overwritten here,
        which is how a helper GPU computes a stage's.
        """


class CachedExperts(NamedTuple):
    matrices: MlpWeights
    locate: Locate | None = None
    mailbox: Mailbox | None = None


@dataclass(frozen=True)
class MoeWeights:
    spec: MoeSpec
    router: Matrix  # [experts, width]
    experts: MlpWeights
    shared: MlpWeights | None
    shared_gate: Matrix | None  # [1, width]
    locate: Locate | None = None  # if `experts` are a `CachedLayer`'s matrices
    mailbox: Mailbox | None = None


@dataclass(frozen=True)
class DeltaWeights:
    spec: DeltaSpec
    conv: Tensor  # [channels, taps], oldest input first
    decay_rate: Tensor  # [value heads], negative
    step_bias: Tensor  # [value heads]
    norm: Tensor  # [value dim]
    eps: float


@dataclass(frozen=True)
class AttentionWeights:
    spec: AttentionSpec
    q_norm: Tensor | None
    k_norm: Tensor | None
    index_q_norm: Tensor | None
    index_k_norm: Tensor | None
    eps: float

    @property
    def widths(self) -> list[int]:
        """The columns of the projection: queries (with gates), keys, values, then the indexer's."""
        spec = self.spec
        kv_width = spec.kv_heads * spec.head_dim
        widths = [spec.heads * spec.head_dim * (1 + spec.gated), kv_width, kv_width]
        if spec.indexer:
            widths += [spec.indexer.heads * spec.indexer.head_dim, spec.indexer.head_dim]
        return widths


@dataclass(frozen=True)
class NgramWeights:
    spec: NgramSpec
    key_norm: Tensor  # [streams, width], like the other two
    query_norm: Tensor
    conv_norm: Tensor
    conv: Tensor  # [streams * width, taps], oldest input first
    eps: float
