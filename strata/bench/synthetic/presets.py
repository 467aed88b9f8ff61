"""The shapes of published models, each with the formats of one of its GGUF files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import gguf

from strata.bench.synthetic import mixes

_TYPES = gguf.LlamaFileType
HEAD_DIM = 256  # full attention
LINEAR_HEAD_DIM = 128  # gated delta net, keys and values
CONV_KERNEL = 4
# The rest applies to qwen4exp only.
STREAMS = 4  # hyper-connection residual streams
INDEXER_HEADS, INDEXER_DIM, INDEXER_BUDGET, INDEXER_POOL = 4, 128, 2048, 4
NGRAM_LAYER, NGRAM_SIZE, HEADS_PER_NGRAM = 1, 3, 8
NGRAM_HEADS = (NGRAM_SIZE - 1) * HEADS_PER_NGRAM


@dataclass(frozen=True)
class Preset:
    """The shapes of a model and the formats of its matrices.

    `mix` maps a tensor's role (its name without layer and suffix) to the formats of
    the tensors in that role, first layer first; other matrices take `default_format`.
    `mtp_mix` gives the formats of the MTP block's matrices, where they are not `mtp_format`.
    """

    arch: str
    file_type: gguf.LlamaFileType
    layers: int
    width: int
    heads: int
    kv_heads: int
    linear_key_heads: int
    linear_value_heads: int
    experts: int
    experts_used: int
    expert_width: int
    default_format: str
    mix: mixes.Mix
    mtp_mix: Mapping[str, str]
    mtp_format: str = "Q8_0"
    mtp: bool = True
    tokenizer: bool = False
    vocab: int = 248_320
    stream_rank: int = 0
    ngram_rows_per_head: int = 0

    @property
    def blocks(self) -> int:
        """The layers, and the MTP block after them."""
        return self.layers + self.mtp

    def has_full_attention(self, block: int) -> bool:
        return block == self.layers or (block + 1) % mixes.ATTENTION_INTERVAL == 0

    def tiny(self) -> Preset:
        """Return the same architecture and formats at a size that suits CPU tests."""
        return replace(
            self,
            layers=8,
            width=512,
            heads=self.heads // self.kv_heads // 4,
            kv_heads=1,
            linear_key_heads=2,
            linear_value_heads=2 * self.linear_value_heads // self.linear_key_heads,
            experts=16,
            experts_used=4,
            expert_width=256 if self.expert_width % 256 == 0 else 128,
            vocab=1024,
            stream_rank=min(self.stream_rank, 32),
            ngram_rows_per_head=min(self.ngram_rows_per_head, 1021),
        )


_QWEN36 = Preset(
    arch="qwen35moe",
    file_type=_TYPES.MOSTLY_Q4_K_M,
    layers=40,
    width=2048,
    heads=16,
    kv_heads=2,
    linear_key_heads=16,
    linear_value_heads=32,
    experts=256,
    experts_used=8,
    expert_width=512,
    default_format="Q8_0",
    mix=mixes.qwen36_q4_k_m(),
    mtp_mix={  # block 40 of Unsloth's UD-Q4_K_XL with MTP
        **dict.fromkeys(mixes.ROUTERS, "BF16"),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "Q4_K"),
        "ffn_down_exps": "Q5_K",
    },
)
_FLASH_NEXT = Preset(
    arch="qwen4exp",
    file_type=_TYPES.MOSTLY_IQ3_S,
    layers=48,
    width=2560,
    heads=24,
    kv_heads=2,
    linear_key_heads=16,
    linear_value_heads=48,
    experts=512,
    experts_used=10,
    expert_width=640,
    default_format="BF16",
    mix=mixes.flash_next_iq3_s(),
    mtp_mix={  # Unsloth's Q8_0 MTP file
        **dict.fromkeys(mixes.ROUTERS, "F32"),
        **dict.fromkeys(mixes.INDEXER, "BF16"),
    },
    stream_rank=320,
    ngram_rows_per_head=700_001,  # about 20 million in the real table
)


def _unquantized(preset: Preset) -> Preset:
    return replace(
        preset,
        file_type=_TYPES.MOSTLY_BF16,
        default_format="BF16",
        mix=dict.fromkeys(mixes.ROUTERS, ("F32",)),
        mtp_format="BF16",
        mtp_mix={},
    )


# `file_type` is only a label, so a mix that has none of its own keeps its model's.
PRESETS: Mapping[str, Preset] = {
    "qwen3.6-35b-a3b": _QWEN36,
    "qwen3.6-35b-a3b-plain": replace(_QWEN36, default_format="Q4_K", mix=mixes.qwen36_plain()),
    "qwen3.6-35b-a3b-ud-q4_k_xl": replace(_QWEN36, mix=mixes.qwen36_q4_k_xl()),
    "qwen3.6-35b-a3b-ud-iq4_xs": replace(_QWEN36, mix=mixes.qwen36_iq4_xs()),
    "qwen3.6-35b-a3b-bf16": _unquantized(_QWEN36),
    "qwen3.6-small": replace(_QWEN36, layers=24, experts=32, vocab=8192),  # for CPU pipelines
    "qwen3.8-flash-next": _FLASH_NEXT,
    "qwen3.8-flash-next-q2_0": replace(_FLASH_NEXT, mix=mixes.flash_next_q2_0()),
    "qwen3.8-flash-next-iq2_xs": replace(_FLASH_NEXT, mix=mixes.flash_next_iq2_xs()),
    "qwen3.8-flash-next-ud-q4_k_xl": replace(
        _FLASH_NEXT, default_format="Q8_0", mix=mixes.flash_next_q4_k_xl()
    ),
    "qwen3.8-flash-next-ud-iq4_xs": replace(
        _FLASH_NEXT, default_format="Q8_0", mix=mixes.flash_next_iq4_xs()
    ),
    "qwen3.8-flash-next-bf16": _unquantized(_FLASH_NEXT),
}
