"""Loads the part of a model that one stage runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from stages.experts.cache import ExpertCache
from stages.kernels.reference import Kernels
from stages.messages import StagePlan
from stages.models.blocks import Entry
from stages.models.decoder import Decoder, Head
from stages.models.mtp import MtpBlock
from stages.models.source import Source
from stages.models.vision import VisionTower
from stages.weights.checkpoint import Checkpoint
from stages.weights.mtp import open_mtp
from stages.weights.ngrams import NgramTable
from stages.weights.vision import open_vision


@dataclass(frozen=True)
class StageModel:
    decoder: Decoder
    ngrams: NgramTable | None
    head: Head | None
    mtp: MtpBlock | None
    expert_cache: ExpertCache | None
    vision: VisionTower | None
    nbytes: int  # of the weights that are always on the device


def load_stage(
    checkpoint: Checkpoint, plan: StagePlan, kernels: Kernels, progress: Callable[[int, int], None]
) -> StageModel:
    """`progress` is told the bytes loaded and their total."""
    spec, layers = checkpoint.spec, range(plan.first_layer, plan.end_layer)
    is_last, block = layers.stop == spec.layers, None
    if is_last and plan.capacity.drafts:
        block = open_mtp(checkpoint, Path(plan.mtp_path) if plan.mtp_path else None)
        assert block, "drafts were planned without an MTP block"
    embeds = layers.start == 0 or block is not None or (is_last and spec.tied_head)
    vision, tower = None, None
    if layers.start == 0 and plan.vision_path:
        vision = open_vision(checkpoint, Path(plan.vision_path))

    loaded, total = 0, sum(map(checkpoint.layer_bytes, layers)) + (vision.nbytes if vision else 0)
    total += is_last * checkpoint.head_bytes + (block.layer_bytes(spec.layers) if block else 0)
    if embeds and not (is_last and spec.tied_head):
        total += checkpoint.embedding_bytes

    def on_placed(nbytes: int) -> None:
        nonlocal loaded
        loaded += nbytes
        progress(min(loaded, total), total)

    cache = None
    if plan.experts:
        cached = [(checkpoint, layer) for layer in layers] + (
            [(block, spec.layers)] if block else []
        )
        cache = ExpertCache(cached, plan, kernels, on_placed)
    if vision:
        device = "cpu" if plan.vision_on_cpu else kernels.device
        tower = VisionTower(vision, device, plan.exact, on_placed)
    counted_apart = loaded
    source, ngrams, head, mtp = Source(checkpoint, kernels, on_placed, cache), None, None, None
    if spec.ngram and spec.ngram.layer in layers:
        ngrams = NgramTable(checkpoint, plan.ngram_cache_rows, plan.threads)
    embedding = source.matrix("token_embd") if embeds else None
    decoder = Decoder(source, layers, embedding, ngrams.format if ngrams else None)
    if is_last:
        output = embedding if embedding and spec.tied_head else source.matrix("output")
        entry = Entry(source, "output_norm", "output_hc", injects=False, gain=spec.logit_scale)
        head = Head(source, entry, output)
        if block and embedding:
            mtp = MtpBlock(replace(source, checkpoint=block), embedding, output)
    progress(total, total)
    return StageModel(decoder, ngrams, head, mtp, cache, tower, loaded - counted_apart)
