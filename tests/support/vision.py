"""A tiny random vision tower by transformers, saved as a checkpoint's and as an mmproj."""

import base64
import io
import json
import shutil
from dataclasses import replace
from unittest.mock import patch

import gguf
import numpy as np
import PIL.Image
import torch
import transformers
from safetensors.torch import load_file, save_file

from stages.messages import Image
from strata.bench.synthetic import PRESETS, write_gguf
from tests.support.models import _randomize

IMAGE_TOKEN = 280
TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "num_heads": 4,
    "intermediate_size": 96,
    "out_hidden_size": 128,
    "num_position_embeddings": 36,
    "patch_size": 4,
    "spatial_merge_size": 2,
}
PREPROCESSOR = {
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.2, 0.3, 0.25],
    "size": {"shortest_edge": 256, "longest_edge": 1 << 24},
    "patch_size": 4,
    "merge_size": 2,
}


def random_tower(family="qwen3_5_moe", **overrides):
    config = transformers.AutoConfig.for_model(f"{family}_vision", **TOWER | overrides)
    with torch.random.fork_rng(devices=[]):
        tower = transformers.AutoModel.from_config(config, dtype=torch.float32)
    _randomize(tower.named_parameters(), 0)
    return tower.eval()


def with_tower(source, folder, tower):
    """Copy a checkpoint to `folder`, and add the tower."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = {f"model.visual.{name}": w.bfloat16() for name, w in tower.state_dict().items()}
    save_file(load_file(source / "model.safetensors") | weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config |= {"vision_config": tower.config.to_dict(), "image_token_id": IMAGE_TOKEN}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PREPROCESSOR))
    return folder


def write_mmproj(path, tower, kind="F32", name="model", projector="qwen3vl_merger", drop=None):
    """The `gguf` package names the tensors, but for those that the converter treats itself."""
    config, writer = tower.config, gguf.GGUFWriter(path, "clip")
    writer.add_name(name)
    writer.add_clip_projector_type(projector)
    writer.add_vision_block_count(config.depth)
    writer.add_vision_head_count(config.num_heads)
    writer.add_vision_embedding_length(config.hidden_size)
    writer.add_vision_feed_forward_length(config.intermediate_size)
    writer.add_vision_projection_dim(config.out_hidden_size)
    writer.add_vision_patch_size(config.patch_size)
    writer.add_vision_spatial_merge_size(config.spatial_merge_size)
    writer.add_vision_image_mean(PREPROCESSOR["image_mean"])
    writer.add_vision_image_std(PREPROCESSOR["image_std"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.depth)
    own = {"merger.norm": "v.post_ln", "merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"}
    for published, weight in tower.state_dict().items():
        module, suffix = published.rsplit(".", 1)
        key = f"{own.get(module) or names.get_name(f'visual.{module}')}.{suffix}"
        if weight.ndim == 5:
            writer.add_tensor(key, weight[:, :, 0].numpy().copy())
            writer.add_tensor(f"{key}.1", weight[:, :, 1].numpy().copy())
        elif key != drop:
            stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
            writer.add_tensor(key, gguf.quantize(weight.numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_with_image_token(path, placeholder="<|image_pad|>"):
    """Write a synthetic Qwen model, 512 wide, with a list of tokens."""
    preset = replace(PRESETS["qwen3.6-small"].tiny(), layers=1, experts=4, mtp=False)
    tokens = [placeholder if index == IMAGE_TOKEN else str(index) for index in range(preset.vocab)]

    def begin(writer):
        writer.add_string("general.architecture", writer.arch)
        writer.add_token_list(tokens)

    path.parent.mkdir(exist_ok=True)
    with patch.object(gguf.GGUFWriter, "add_architecture", begin):
        write_gguf(path, preset, threads=1)
    return path


def noise(width, height, seed=0):
    values = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(values)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def as_image(picture):
    return Image(
        start=0, rows=picture.rows, columns=picture.columns, token=0, pixels=picture.pixels
    )
