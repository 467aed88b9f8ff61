"""The shapes of published models, and the formats of the matrices in their GGUF files."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import gguf

HEAD_DIM = 256  # full attention
LINEAR_HEAD_DIM = 128  # gated delta net, keys and values
ATTENTION_INTERVAL = 4  # every fourth layer has full attention
CONV_KERNEL = 4
MTP_FORMAT = "Q8_0"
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
    `mtp_mix` gives the formats of the MTP block's matrices, where they are not `MTP_FORMAT`.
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
    mix: Mapping[str, Sequence[str]]
    mtp_mix: Mapping[str, str]
    mtp: bool = True
    vocab: int = 248_320
    stream_rank: int = 0
    ngram_rows_per_head: int = 0

    @property
    def blocks(self) -> int:
        """The layers, and the MTP block after them."""
        return self.layers + self.mtp

    def has_full_attention(self, block: int) -> bool:
        return block == self.layers or (block + 1) % ATTENTION_INTERVAL == 0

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


def _by_layer(layers: int, default: str, **exceptions: Sequence[int]) -> list[str]:
    chosen = {layer: name for name, where in exceptions.items() for layer in where}
    return [chosen.get(layer, default) for layer in range(layers)]


def _in_runs(**counts: int) -> list[str]:
    """Give formats to the layers in order, where only their counts are known."""
    return [name for name, count in counts.items() for _ in range(count)]


def _qwen36_mix() -> dict[str, Sequence[str]]:
    # Unsloth's UD-Q4_K_M file, which keeps the dense matrices in Q8_0.
    return {
        **dict.fromkeys(("ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_alpha", "ssm_beta"), ("F32",)),
        "output": ["Q6_K"],
        "ffn_gate_exps": ["Q4_K"],
        "ffn_up_exps": ["Q4_K"],
        "ffn_down_exps": _in_runs(Q5_K=37, Q6_K=3),
    }


def _qwen36_plain_mix() -> dict[str, Sequence[str]]:
    # llama-quantize's own Q4_K_M: more bits for the first and last eighth of the layers
    # and for every third layer between.
    formats = _by_layer(40, "Q4_K", Q6_K=[*range(5), *range(7, 35, 3), *range(35, 40)])
    return {
        "output": ["Q6_K"],
        "ffn_gate_inp": ["F32"],
        "ffn_gate_inp_shexp": ["F32"],
        "ffn_down_exps": formats,
        "ffn_down_shexp": formats,
        "attn_v": formats[ATTENTION_INTERVAL - 1 :: ATTENTION_INTERVAL],
        "attn_qkv": [name for i, name in enumerate(formats) if (i + 1) % ATTENTION_INTERVAL],
    }


def _flash_next_mix() -> dict[str, Sequence[str]]:
    # ISTA-DASLab's GSQ-RCO IQ3_S file, whose name is only a size class. The routed
    # experts follow it layer by layer, the dense matrices by the count of each format.
    gate_and_up = _by_layer(
        48,
        "IQ2_S",
        IQ3_XXS=(0, 7, 12, 14, 16, 18, 20, 22, 30, 31, 33, 37, 38, 41, 42, 43, 46),
        IQ3_S=(17, 21, 25, 27, 28, 29, 35, 40, 44, 45),
        IQ4_XS=(47,),
    )
    return {
        "token_embd": ["IQ4_XS"],
        "per_layer_token_embd": ["IQ4_NL"],
        "output": ["Q6_K"],
        "ple_conv1d": ["F16"],
        "ffn_gate_exps": gate_and_up,
        "ffn_up_exps": gate_and_up,
        "ffn_down_exps": _by_layer(48, "IQ4_NL", Q2_0=(1, 8, 10, 12, 13, 20, 21, 30, 36)),
        "ffn_gate_shexp": _in_runs(Q4_K=16, Q5_K=4, IQ4_XS=15, Q6_K=13),
        "ffn_up_shexp": _in_runs(Q4_K=14, Q5_K=8, IQ4_XS=13, Q6_K=13),
        "ffn_down_shexp": _by_layer(48, "IQ4_NL", Q8_0=(47,)),
        "attn_qkv": _in_runs(Q6_K=22, Q5_K=10, Q4_K=2, IQ4_XS=2),
        "attn_gate": _in_runs(Q6_K=14, Q4_K=10, IQ4_XS=8, Q5_K=4),
        "ssm_out": _in_runs(Q6_K=29, Q5_K=4, Q4_K=3),
        "attn_q": _in_runs(Q6_K=5, Q5_K=3, IQ4_XS=3, Q4_K=1),
        "attn_k": _in_runs(Q6_K=11, IQ4_XS=1),
        "attn_v": _in_runs(Q6_K=10, Q5_K=2),
        "attn_output": _in_runs(Q6_K=11, Q4_K=1),
    }


_QWEN36 = Preset(
    arch="qwen35moe",
    file_type=gguf.LlamaFileType.MOSTLY_Q4_K_M,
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
    mix=_qwen36_mix(),
    mtp_mix={  # block 40 of Unsloth's UD-Q4_K_XL with MTP
        **dict.fromkeys(("ffn_gate_inp", "ffn_gate_inp_shexp"), "BF16"),
        **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), "Q4_K"),
        "ffn_down_exps": "Q5_K",
    },
)
PRESETS: Mapping[str, Preset] = {
    "qwen3.6-35b-a3b": _QWEN36,
    "qwen3.6-35b-a3b-plain": replace(_QWEN36, default_format="Q4_K", mix=_qwen36_plain_mix()),
    "qwen3.6-small": replace(_QWEN36, layers=24, experts=32, vocab=8192),  # for CPU pipelines
    "qwen3.8-flash-next": Preset(
        arch="qwen4exp",
        file_type=gguf.LlamaFileType.MOSTLY_IQ3_S,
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
        mix=_flash_next_mix(),
        mtp_mix={  # Unsloth's Q8_0 MTP file
            **dict.fromkeys(("ffn_gate_inp", "ffn_gate_inp_shexp"), "F32"),
            **dict.fromkeys(("indexer.q_proj", "indexer.k_proj"), "BF16"),
        },
        stream_rank=320,
        ngram_rows_per_head=700_001,  # about 20 million in the real table
    ),
}
