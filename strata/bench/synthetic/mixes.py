"""The formats of the matrices in published GGUF files: see `Preset.mix`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

Mix = Mapping[str, Sequence[str]]

ATTENTION_INTERVAL = 4  # every fourth layer has full attention
ROUTERS = ("ffn_gate_inp", "ffn_gate_inp_shexp")
INDEXER = ("indexer.q_proj", "indexer.k_proj")
_GATES = (*ROUTERS, "ssm_alpha", "ssm_beta")
_DENSE = (
    *("attn_qkv", "attn_gate", "ssm_out", "attn_q", "attn_k", "attn_v", "attn_output"),
    *("ffn_gate_shexp", "ffn_up_shexp"),
)
# What each publisher's Flash-Next files have in common.
_ISTA: Mix = {"per_layer_token_embd": ["IQ4_NL"], "ple_conv1d": ["F16"]}
_UNSLOTH: Mix = {
    **dict.fromkeys((*_GATES, "hc_attn_inject", "hc_ffn_inject", "ple_conv1d"), ("F32",)),
    **dict.fromkeys(INDEXER, ("BF16",)),
    "per_layer_token_embd": ["IQ4_NL"],
}


def _by_layer(layers: int, default: str, **exceptions: Sequence[int]) -> list[str]:
    chosen = {layer: name for name, where in exceptions.items() for layer in where}
    return [chosen.get(layer, default) for layer in range(layers)]


def _in_runs(**counts: int) -> list[str]:
    """Give formats to the layers in order, where only their counts are known."""
    return [name for name, count in counts.items() for _ in range(count)]


def _experts(gate_and_up: Sequence[str], down: Sequence[str]) -> Mix:
    return {"ffn_gate_exps": gate_and_up, "ffn_up_exps": gate_and_up, "ffn_down_exps": down}


def qwen36_q4_k_m() -> Mix:
    # Unsloth's UD-Q4_K_M file, which keeps the dense matrices in Q8_0.
    return {
        **dict.fromkeys(_GATES, ("F32",)),
        **_experts(["Q4_K"], _in_runs(Q5_K=37, Q6_K=3)),
        "output": ["Q6_K"],
    }


def qwen36_q4_k_xl() -> Mix:
    experts = _experts(_in_runs(Q4_K=39, Q5_K=1), _in_runs(Q5_K=36, Q6_K=4))
    return {**qwen36_q4_k_m(), **experts, "output": ["Q8_0"]}


def qwen36_iq4_xs() -> Mix:
    return {**qwen36_q4_k_m(), **_experts(["IQ3_S"], _in_runs(IQ4_XS=37, Q6_K=3))}


def qwen36_plain() -> Mix:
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


def flash_next_iq3_s() -> Mix:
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
        **_ISTA,
        "token_embd": ["IQ4_XS"],
        "output": ["Q6_K"],
        **_experts(gate_and_up, _by_layer(48, "IQ4_NL", Q2_0=(1, 8, 10, 12, 13, 20, 21, 30, 36))),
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


def flash_next_q2_0() -> Mix:
    # ISTA-DASLab's. Of the dense matrices only the totals are known, so the roles share them alike.
    dense = _in_runs(Q2_0=41, Q3_K=90, IQ4_XS=56, Q4_K=31, Q5_K=12, Q6_K=10)
    return {
        **_ISTA,
        **dict.fromkeys(_DENSE, dense),
        **_experts(["Q2_0"], ["Q2_0"]),
        "token_embd": ["Q3_K"],
        "output": ["Q5_K"],
        "ple_key": ["Q2_0"],
        "attn_output": _in_runs(Q4_K=7, Q5_K=3, Q6_K=2),
        "ffn_down_shexp": _in_runs(Q2_0=16, Q4_0=16, Q5_0=7, IQ4_NL=7, Q8_0=2),
    }


def flash_next_iq2_xs() -> Mix:
    # ISTA-DASLab's, with the dense matrices shared as above. It holds no IQ2_XS.
    gate_and_up = _by_layer(
        48, "IQ2_S", IQ2_XXS=(1, 4, 9, 10, 11, 14, 18, 19, 27, 29, 30), IQ1_M=(8, 13, 37)
    )
    return {
        **_ISTA,
        **dict.fromkeys(_DENSE, _in_runs(IQ4_XS=179, IQ3_S=44, Q6_K=29)),
        **dict.fromkeys(("token_embd", "output"), ("IQ4_XS",)),
        **_experts(gate_and_up, ["Q2_0"]),
        "ffn_down_shexp": _in_runs(IQ4_NL=36, Q8_0=7, Q2_0=5),
    }


def flash_next_q4_k_xl() -> Mix:
    down = _by_layer(48, "Q5_1", Q8_0=(2, 4, 30, 46, 47))
    return {**_UNSLOTH, **_experts(_by_layer(48, "Q4_K", Q5_K=(2,)), down)}


def flash_next_iq4_xs() -> Mix:
    # The four-shard file. A matrix that may be either Q6_K or Q8_0 is taken to be Q6_K.
    gate_and_up = _in_runs(IQ3_XXS=28, IQ4_XS=17, IQ2_S=3)
    return {
        **_UNSLOTH,
        **dict.fromkeys((*_DENSE, "output", "token_embd", "ple_key", "ple_value"), ("Q6_K",)),
        "ssm_out": ["Q8_0"],
        **_experts(gate_and_up, _in_runs(Q5_0=33, IQ4_NL=13, Q2_0=2)),
    }
