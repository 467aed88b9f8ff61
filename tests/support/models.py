"""Tiny random models of every family, written by transformers, which is then their oracle."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

FAMILIES = ("qwen4_exp", "qwen3_5_moe", "qwen3_5", "granitemoe", "llama")
VOCAB = 288  # 256 bytes, `MERGES`, `SPECIAL`, then padding that no token stands for
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("e", "r"), ("l", "l")]
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, IM_START, IM_END = range(256 + len(MERGES), 256 + len(MERGES) + len(SPECIAL))
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "bos_token_id": None,
    "eos_token_id": END_OF_TEXT,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0},
}
_QWEN = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,  # and three value heads to each: the two head orders differ
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": _COMMON["rope_parameters"]
    | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_QWEN_MOE = _QWEN | {
    "num_experts": 12,  # over ten, so that the order of their names is not their own
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 32,
}
_CONFIGS = {
    "qwen4_exp": _QWEN_MOE
    | {
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 32,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [3],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "make_ngram_vocab_size_divisible_by": 48,
        "split_ngram_parts": 12,
    },
    "qwen3_5_moe": _QWEN_MOE,
    "qwen3_5": _QWEN | {"intermediate_size": 96, "tie_word_embeddings": True},
    "granitemoe": {
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "tie_word_embeddings": True,
        "embedding_multiplier": 0.4,  # above 1, the tied head would repeat the last token
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.25,
        "logits_scaling": 0.8,
    },
    "llama": {"intermediate_size": 96},
}


def _randomize(weights, seed):
    generator = torch.Generator().manual_seed(seed)
    for name, weight in weights:
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):
            values = 0.5 * noise - 1  # a state that lasts some tens of tokens
        elif weight.ndim == 1:
            values = weight + 0.2 * noise  # a norm starts at its family's neutral value, 0 or 1
        elif name.endswith(("embed_tokens.weight", "lm_head.weight")):
            values = 0.2 * noise  # logits with a deviation of about 2
        else:
            values = noise * weight.shape[-1] ** -0.5
        weight.data = values.bfloat16().float()  # exact whichever float type is saved


def _write_tokenizer(folder):
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in MERGES]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(text, normalized=False) for text in SPECIAL])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def random_model(family, **overrides):
    """Return the family's float32 model. `overrides` replace entries of its config."""
    settings = json.loads(json.dumps(_COMMON | _CONFIGS[family] | overrides))  # a deep copy
    model_type = f"{family}_text" if family.startswith("qwen") else family
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    _randomize(model.named_parameters(), FAMILIES.index(family))
    model.generation_config.eos_token_id = [IM_END, END_OF_TEXT]
    return model.eval()


def _random_mtp_block(model):
    """Return an MTP block for a Qwen model, under the published names."""
    trunk, width = model.model, model.config.hidden_size
    layer = next(layer for layer in trunk.layers if hasattr(layer, "self_attn"))
    shapes = {f"layers.0.{n}": w.shape for n, w in layer.named_parameters() if n[:4] != "ple."}
    shapes["pre_fc_norm_embedding.weight"] = width
    shapes["pre_fc_norm_hidden.weight"] = width * getattr(model.config, "hc_count", 1)
    if mixer := getattr(trunk, "hyper_connection_mixer", None):
        shapes |= {name: w.shape for name, w in mixer.named_parameters("hyper_connection_mixer")}
        shapes |= dict.fromkeys(("fc_embedding.weight", "fc_hidden.weight"), (width, width))
    else:
        shapes |= {"fc.weight": (width, 2 * width), "norm.weight": width}
    block = {f"mtp.{name}": torch.zeros(shape) for name, shape in shapes.items()}
    _randomize(block.items(), len(FAMILIES))
    return {name: weight.bfloat16() for name, weight in block.items()}


def write_random_checkpoint(folder, family, *, mtp=True, **overrides) -> Path:
    """Save `random_model` in bfloat16, which loses nothing, with a tokenizer and a template.

    A Qwen model also gets a random MTP block, unless `mtp` is off.
    """
    model = random_model(family, **overrides).bfloat16()
    model.save_pretrained(folder)
    if mtp and family.startswith("qwen"):
        path = Path(folder) / "model.safetensors"
        tensors = load_file(path) | _random_mtp_block(model)
        path.unlink()  # the tensors are mapped from it
        save_file(tensors, path, {"format": "pt"})
    _write_tokenizer(folder)
    return Path(folder)


def load_reference(folder):
    """Return transformers' float32 model of a folder."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def mtp_reference(folder):
    """Return `logits(ids, drafts=())`, by transformers' float32 MTP block of a Qwen folder.

    It gives a row for each token of `ids[1:] + drafts`: the logits of the token after that one.
    The rows of `ids` start from the trunk's state, those of `drafts` from the block's own.
    """
    from transformers.modeling_layers import MtpModel

    model = load_reference(folder)
    model.config.num_mtp_layers = 1
    model.config.mtp_layer_types = list(set(model.config.layer_types) - {"linear_attention"})
    block, states = MtpModel.from_pretrained(model).eval(), []
    for owner, norm in ((model.model, "norm"), (block.layers[0], "post_norm")):
        if mixer := getattr(owner, "hyper_connection_mixer", None):
            mixer.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
        else:
            getattr(owner, norm).register_forward_hook(lambda *call: states.append(call[2]))

    @torch.no_grad()
    def logits(ids, drafts=()):
        model.model(torch.tensor([ids[:-1]]))
        hidden, tokens = states.pop(), torch.tensor([[*ids[1:], *drafts]])
        for rows in range(len(ids) - 1, tokens.shape[1] + 1):
            positions = torch.arange(1, rows + 1)[None]
            output = block.forward_layer(0, hidden, positions, None, tokens[:, :rows])
            hidden = torch.cat([hidden, states.pop()[:, -1:]], dim=1)
        return model.lm_head(output)[0]

    return logits


def _gguf_tensors(model):
    config = model.config
    architecture = gguf.MODEL_ARCH.LLAMA
    if config.model_type == "granitemoe":
        architecture = gguf.MODEL_ARCH.GRANITE_MOE
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().numpy()
        block = ".".join(["blk", *name.split(".")[2:3]])
        if name.endswith("experts.gate_up_proj"):
            gate, up = np.split(values, 2, axis=1)
            yield from {f"{block}.ffn_gate_exps": gate, f"{block}.ffn_up_exps": up}.items()
        elif name.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps", values
        elif name.endswith("router.weight"):
            yield f"{block}.ffn_gate_inp", values
        else:
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                # llama.cpp turns neighbouring features, so feature i moves beside i + half.
                half = model.model.layers[0].self_attn.head_dim // 2
                rows = np.arange(len(values)).reshape(-1, 2, half).transpose(0, 2, 1)
                values = values[rows.ravel()]
            yield names.get_name(name.removesuffix(".weight")), values


def _add_shape(writer, model):
    config, rope = model.config, model.config.rope_parameters
    head_dim = model.model.layers[0].self_attn.head_dim
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        divisors = plain / model.model.rotary_emb.inv_freq.numpy()
        writer.add_tensor("rope_freqs.weight", divisors.astype(np.float32))
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _add_tokenizer(writer, folder, vocab):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    kinds = gguf.TokenType
    types = [kinds.NORMAL] * len(tokens) + [kinds.UNUSED] * (vocab - len(tokens))
    for index, token in tokenizer.added_tokens_decoder.items():
        types[index] = kinds.CONTROL if token.special else kinds.USER_DEFINED
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(len(tokens), vocab)])
    writer.add_token_types(types)
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def write_as_gguf(folder, path, matrix_type="F32", *, shard_tensors=0, edit=None) -> Path:
    """Write a Llama or Granite folder as llama.cpp's converter would; return the first file.

    With `shard_tensors`, the file is split, and its first shard has no tensors.
    `edit(writer)` may change anything before it is written.
    """
    model = load_reference(folder)
    writer = gguf.GGUFWriter(
        path,
        model.config.model_type,
        split_max_tensors=shard_tensors,
        small_first_shard=bool(shard_tensors),
    )
    _add_shape(writer, model)
    _add_tokenizer(writer, folder, model.config.vocab_size)
    for name, values in _gguf_tensors(model):
        plain = values.ndim == 1 or name.endswith("ffn_gate_inp")
        kind = gguf.GGMLQuantizationType["F32" if plain else matrix_type]
        packed = gguf.quantize(np.ascontiguousarray(values), kind)
        writer.add_tensor(f"{name}.weight", packed, raw_dtype=kind)
    if edit:
        edit(writer)
    first = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first
