"""The vision tower, from a checkpoint's own files or from an mmproj GGUF."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from stages.errors import ModelError
from stages.weights.checkpoint import Checkpoint
from stages.weights.description import Positive, Size, Small
from stages.weights.files import reading
from stages.weights.formats import Packed
from stages.weights.gguf_file import read_gguf
from stages.weights.inventory import Inventory
from stages.weights.safetensors_file import read_config, read_tensors, weight_files
from stages.weights.vision_spec import CHANNELS, MAX_IMAGE_TOKENS, VisionSpec

__all__ = ["PREPROCESSOR_FILES", "VisionCheckpoint", "VisionSpec", "mmproj_files", "open_vision"]

PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
PATCH_KERNEL = "v.patch_embd.weight"
_PLACEHOLDER = "<|image_pad|>"
_PUBLISHED_MIN_PIXELS = 256 * 256
_ROOTS = ("model.visual.", "visual.")
_FRAMES = 2  # of the patch kernel; a still image fills both
_MODULES = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.blk": "blocks",
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "v.post_ln": "merger.norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_GGUF_KEYS = {
    "depth": "block_count",
    "num_heads": "attention.head_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "out_hidden_size": "projection_dim",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
    "image_mean": "image_mean",
    "image_std": "image_std",
    "min_pixels": "image_min_pixels",
    "max_pixels": "image_max_pixels",
}
_Mean = Annotated[float, Meta(ge=-1e3, le=1e3)]


class _Rotary(Struct):
    rope_type: Literal["axial"] = "axial"
    rope_theta: Annotated[float, Meta(ge=1e4, le=1e4)] = 1e4


class _Tower(Struct):
    """config.json's `vision_config`. What has a default here may have no other value."""

    depth: Small
    num_heads: Small
    hidden_size: Size
    intermediate_size: Size
    out_hidden_size: Size
    num_position_embeddings: Size
    patch_size: Annotated[int, Meta(ge=1, le=64)]
    spatial_merge_size: Annotated[int, Meta(ge=1, le=4)]
    temporal_patch_size: Literal[2] = 2
    in_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: Annotated[list[int], Meta(max_length=0)] = []
    rope_parameters: _Rotary | None = None


class _Preprocessor(Struct):
    image_mean: tuple[_Mean, _Mean, _Mean] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    size: dict[str, Size | None] | None = None
    min_pixels: Size | None = None
    max_pixels: Size | None = None


@dataclass(frozen=True)
class VisionCheckpoint:
    """A tower whose headers were checked. `path`, a folder or an mmproj, opens it again."""

    path: Path
    spec: VisionSpec
    # Under the names of `spec.shapes()`. A tensor is the sum of its parts: the patch kernel has
    # one for each frame.
    tensors: Mapping[str, tuple[Packed, ...]]
    model_name: object = None  # as an mmproj gives it

    @property
    def nbytes(self) -> int:
        """The size in its files."""
        return sum(part.data.nbytes for parts in self.tensors.values() for part in parts)


def _checked[T](path: Path, what: str, values: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise ModelError(f"{path}: Strata cannot use its {what}: {error!s:.200}") from None


def _placeholder(checkpoint: Checkpoint) -> int:
    """Return the image token. It is the language model's, wherever the tower comes from."""
    path, values = checkpoint.path, checkpoint.metadata
    if checkpoint.is_gguf:
        token = values.get(f"{values['general.architecture']}.ple.image_token_id")
        if token is None:
            tokens = values.get("tokenizer.ggml.tokens")
            if not isinstance(tokens, list) or _PLACEHOLDER not in tokens:
                raise ModelError(f"{path} has no token {_PLACEHOLDER} to stand for an image")
            token = tokens.index(_PLACEHOLDER)
    else:
        token = read_config(path).get("image_token_id")
    index = _checked(path, "image_token_id", token, int)
    if not 0 <= index < checkpoint.spec.vocab:
        raise ModelError(f"{path}: image_token_id = {index} is not in its vocabulary")
    return index


def _build_spec(path: Path, tower: _Tower, images: _Preprocessor, model: Checkpoint) -> VisionSpec:
    if tower.out_hidden_size != model.spec.width:
        raise ModelError(
            f"{path} is another model's vision tower: its output is {tower.out_hidden_size} wide, "
            f"and {model.path.name} needs {model.spec.width}"
        )
    if tower.hidden_size % (8 * tower.num_heads):  # else PyTorch has no fused attention for it
        raise ModelError(f"{path}: the width of its vision tower's heads is not a multiple of 8")
    token_pixels = (tower.patch_size * tower.spatial_merge_size) ** 2
    size, cap = images.size or {}, MAX_IMAGE_TOKENS * token_pixels
    # Where the files give no bound: the published one, or less for a tower made for small images.
    usual = min(_PUBLISHED_MIN_PIXELS, tower.num_position_embeddings * tower.patch_size**2 // 4)
    return VisionSpec(
        layers=tower.depth,
        heads=tower.num_heads,
        hidden_width=tower.hidden_size,
        mlp_width=tower.intermediate_size,
        width=tower.out_hidden_size,
        position_side=math.isqrt(tower.num_position_embeddings),
        patch_size=tower.patch_size,
        merge_size=tower.spatial_merge_size,
        mean=images.image_mean,
        std=images.image_std,
        # Scaling up rounds up, and must stay under the cap too.
        min_pixels=min(images.min_pixels or size.get("shortest_edge") or usual or 1, cap // 2),
        max_pixels=min(images.max_pixels or size.get("longest_edge") or cap, cap),
        token=_placeholder(model),
    )


def _read_preprocessor(folder: Path) -> _Preprocessor:
    for name in PREPROCESSOR_FILES:
        if (folder / name).exists():
            values = read_config(folder, name)
            values = values.get("image_processor", values)
            return _checked(folder / name, "image settings", values, _Preprocessor)
    return _Preprocessor()


def _take_published(
    inventory: Inventory, root: str, name: str, shape: tuple[int, ...]
) -> tuple[Packed, ...]:
    published = name
    for ours, theirs in _MODULES.items():
        published = published.replace(ours, theirs)
    if name != PATCH_KERNEL:
        return (inventory.take(root + published, shape),)
    kernel = inventory.take(root + published, (shape[0], CHANNELS, _FRAMES, *shape[2:]))
    return tuple(Packed(kernel.format, shape, kernel.data[:, :, i]) for i in range(_FRAMES))


def _from_folder(folder: Path, checkpoint: Checkpoint) -> VisionCheckpoint | None:
    config = read_config(folder)
    if not config.get("vision_config") or config.get("language_model_only"):
        return None
    files = sorted({folder / name for root in _ROOTS for name in weight_files(folder, root)})
    if not (found := read_tensors(files, lambda name: name.startswith(_ROOTS))):
        return None
    tower = _checked(folder / "config.json", "vision_config", config["vision_config"], _Tower)
    spec = _build_spec(folder, tower, _read_preprocessor(folder), checkpoint)
    inventory = Inventory(folder, found)
    root = next(root for root in _ROOTS if min(found).startswith(root))
    tensors = {n: _take_published(inventory, root, n, shape) for n, shape in spec.shapes().items()}
    inventory.require_empty()
    return VisionCheckpoint(folder, spec, tensors)


def _from_mmproj(path: Path, checkpoint: Checkpoint) -> VisionCheckpoint:
    file = read_gguf(path)
    metadata, inventory = file.metadata, Inventory(file.path, file.tensors)
    if metadata.get("general.architecture") != "clip":
        raise ModelError(f"{path} is not a vision tower (mmproj)")
    kind = metadata.get("clip.projector_type") or metadata.get("clip.vision.projector_type")
    if kind != "qwen3vl_merger":
        raise ModelError(f"{path} is a vision tower of the kind {kind!r:.80}, not Qwen's")
    if any(name.startswith("v.deepstack.") for name in file.tensors):
        raise ModelError(f"{path} is another model's vision tower: it has deepstack layers")
    keys = {name: f"clip.vision.{key}" for name, key in _GGUF_KEYS.items()}
    values = {name: metadata[key] for name, key in keys.items() if key in metadata}
    values["num_position_embeddings"] = inventory.peek("v.position_embd.weight").shape[0]
    tower = _checked(path, "clip.vision metadata", values, _Tower)
    images = _checked(path, "clip.vision metadata", values, _Preprocessor)
    spec = _build_spec(path, tower, images, checkpoint)
    tensors = {}
    for name, shape in spec.shapes().items():
        parts = (name, f"{name}.1") if name == PATCH_KERNEL else (name,)
        tensors[name] = tuple(inventory.take(part, shape) for part in parts)
    inventory.require_empty()
    return VisionCheckpoint(file.path, spec, tensors, metadata.get("general.name"))


def mmproj_files[P: PurePath](files: Iterable[P]) -> list[P]:
    """Pick out the mmproj files: BF16 first, which the towers are published in, then F16, F32."""

    def rank(file: P) -> tuple[list[bool], P]:
        return [kind not in file.name.lower() for kind in ("bf16", "f16", "f32", "q8_0")], file

    named = (f for f in files if "mmproj" in f.name.lower() and f.suffix.lower() == ".gguf")
    return sorted(named, key=rank)


def _beside(checkpoint: Checkpoint) -> VisionCheckpoint | None:
    """Return the best mmproj near a GGUF that fits it, or else raise the first one's error."""
    folder = checkpoint.path.parent
    files = mmproj_files(folder.glob("*"))
    if folder.name.lower() in checkpoint.path.name.lower():  # a folder for each quant
        files += mmproj_files(folder.parent.glob("*"))
    towers, errors = [], []
    for file in files:
        try:
            towers.append(_from_mmproj(file, checkpoint))
        except ModelError as error:
            errors.append(error)
    if errors and not towers:
        raise errors[0]
    name = checkpoint.metadata.get("general.name")  # related models have towers of one shape
    return min(towers, key=lambda tower: tower.model_name != name, default=None)


def open_vision(checkpoint: Checkpoint, path: Path | None = None) -> VisionCheckpoint | None:
    """Check the headers of the tower in `path`, or else of the model's own, which it may lack.

    A GGUF's own tower is an mmproj beside it.
    """
    if not checkpoint.spec.delta:
        if path is None:
            return None
        raise ModelError(f"{path} is of no use: {checkpoint.spec.family} models take no images")
    if path is None and checkpoint.is_gguf:
        return _beside(checkpoint)
    if path is None:
        return _from_folder(checkpoint.path, checkpoint)
    with reading(path):
        is_folder = path.is_dir()
    if tower := (_from_folder if is_folder else _from_mmproj)(path.absolute(), checkpoint):
        return tower
    raise ModelError(f"{path} holds no vision tower")
