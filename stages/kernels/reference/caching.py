"""The expert cache's policy, and its copies."""

from __future__ import annotations

import time
import warnings

import torch
from torch import Tensor

from stages.experts.arena import GRANULE_BYTES
from stages.kernels.operands import (
    ANSWERED,
    ASKED,
    CREDIT,
    GAVE_UP,
    LAYER,
    ROWS,
    WINDOWS,
    CachedLayer,
    Demand,
    Mailbox,
    Matrix,
    MlpWeights,
    Transit,
    Work,
)

WHOLE = 256  # a share of the misses counts these parts
PATIENCE_SECONDS = 30


def assign(layer: CachedLayer, demand: Demand | None, transit: Transit | None) -> None:
    wanted = torch.ones_like(layer.filled, dtype=torch.bool)
    if demand:
        counts = demand.counts
        if demand.chosen is not None:
            counts = torch.bincount(demand.chosen, minlength=len(wanted))
        assert counts is not None
        layer.scores.mul_(demand.decay).add_(counts * demand.gain)
        wanted = counts > 0
    if transit is None:
        return
    size, counters = layer.offsets[-1] // GRANULE_BYTES, layer.counters.tolist()
    homes, scores, wanted = layer.homes.cpu(), layer.scores.cpu(), wanted.cpu()
    housed = (homes >= 0) & (homes + size <= transit.limit)
    filled = layer.filled.cpu().bool() & housed
    missing = torch.where(wanted & ~filled)[0]
    # What is left over of the share is carried on, so that single misses take turns.
    quota, credit = divmod(counters[CREDIT] + round(transit.share * WHOLE) * len(missing), WHOLE)
    errands = missing[scores[missing].argsort(descending=True, stable=True)[:quota]]
    places, spare = torch.where(filled, homes, -1), transit.start
    adapts = transit.every and counters[WINDOWS] % transit.every == 0
    for expert in errands.tolist():
        # A slot that holds nothing goes first, and none that this window wants.
        worth = torch.where(housed & ~wanted, torch.where(filled, scores, -1.0), torch.inf)
        victim = int(worth.argmin())
        if adapts and not housed[expert] and worth[victim] < scores[expert]:
            homes[[expert, victim]] = homes[[victim, expert]]
            housed[[expert, victim]] = torch.tensor([True, False])
        if housed[expert]:
            places[expert], filled[expert] = homes[expert], True
        else:
            places[expert], spare = spare, spare + size
    layer.homes.copy_(homes)
    layer.filled.copy_(filled & housed)
    layer.places.copy_(places)
    layer.errands[0], layer.errands[1 : 1 + quota] = quota, errands.sort().values
    tally = (
        int(wanted.sum()) - len(missing),
        quota,
        len(missing) - quota,
        1,
        credit - counters[CREDIT],
    )
    layer.counters[: len(tally)] += layer.counters.new_tensor(tally)


def fetch(layer: CachedLayer) -> None:
    count, *errands = layer.errands.tolist()
    places, memory = layer.places.tolist(), layer.matrices.gate.data
    for stack, start in zip(layer.stacks, layer.offsets, strict=False):
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors
            matrices = torch.from_numpy(stack.data).flatten(1)
        for expert in errands[:count]:
            memory[places[expert] * GRANULE_BYTES + start :][: matrices.shape[1]] = matrices[expert]


def post(box: Mailbox, layer: int, work: Work, places: Tensor) -> None:
    rows, theirs = len(work.x), places[work.chosen] < 0
    box.pending[0] = asks = bool(theirs.any())
    if asks:
        box.chosen[:rows].copy_(work.chosen.where(theirs, -1).view(rows, -1))
        box.shares[:rows].copy_(work.shares.view(rows, -1))
        box.x[:rows].copy_(work.x)
        box.words[LAYER], box.words[ROWS] = layer, rows
        box.words[ASKED] = box.words[ANSWERED] ^ 1


def collect(box: Mailbox, out: Tensor) -> None:
    if box.pending[0]:
        words, deadline = box.words.numpy(), time.monotonic() + PATIENCE_SECONDS
        while words[ANSWERED] != words[ASKED] and not words[GAVE_UP]:
            words[GAVE_UP] = time.monotonic() > deadline
            time.sleep(0)
        out += box.out[: len(out)].to(out.device)


def by_place(cached: MlpWeights) -> MlpWeights:
    """View the cache as stacks with a matrix at every granule, so that a place is an index."""

    def view(matrix: Matrix) -> Matrix:
        rows, row_bytes = matrix.shape[1], matrix.format.row_bytes(matrix.shape[2])
        count = (len(matrix.data) - rows * row_bytes) // GRANULE_BYTES + 1
        data = matrix.data.as_strided((count, rows, row_bytes), (GRANULE_BYTES, row_bytes, 1))
        return Matrix(matrix.format, (count, *matrix.shape[1:]), data)

    return MlpWeights(view(cached.gate), view(cached.up), view(cached.down))
