"""The expert cache's policy, and its copies."""

from __future__ import annotations

import torch

from stages.experts.arena import GRANULE_BYTES
from stages.kernels.operands import CachedLayer, Demand, Matrix, MlpWeights, Transit


def assign(layer: CachedLayer, demand: Demand | None, transit: Transit | None, every: int) -> None:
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
    size = layer.offsets[-1] // GRANULE_BYTES
    homes, scores, wanted = layer.homes.cpu(), layer.scores.cpu(), wanted.cpu()
    housed = (homes >= 0) & (homes + size <= transit.limit)
    filled = layer.filled.cpu().bool() & housed
    missing = wanted & ~filled
    places, spare = homes.clone(), transit.start
    adapts = every and layer.counters[2] % every == 0
    for expert in torch.where(wanted & ~housed)[0].tolist():
        # A slot that holds nothing goes first, and none that this window reads.
        worth = torch.where(housed & ~wanted, torch.where(filled, scores, -1.0), torch.inf)
        victim = int(worth.argmin())
        if adapts and worth[victim] < scores[expert]:
            homes[[expert, victim]] = homes[[victim, expert]]
            housed[[expert, victim]] = torch.tensor([True, False])
            places[expert] = homes[expert]
        else:
            places[expert], spare = spare, spare + size
    errands = torch.where(missing)[0]
    layer.homes.copy_(homes)
    layer.filled.copy_((filled | wanted) & housed)
    layer.places.copy_(places)
    layer.errands[0], layer.errands[1 : 1 + len(errands)] = len(errands), errands
    tally = [int(wanted.sum()) - len(errands), len(errands), 1]
    layer.counters.add_(layer.counters.new_tensor(tally))


def fetch(layer: CachedLayer) -> None:
    count, *errands = layer.errands.tolist()
    places, arena = layer.places.tolist(), layer.matrices.gate.data
    for expert in errands[:count]:
        arena[places[expert] * GRANULE_BYTES :][: layer.offsets[-1]] = layer.host[expert]


def by_place(cached: MlpWeights) -> MlpWeights:
    """View the cache as stacks with a matrix at every granule, so that a place is an index."""

    def view(matrix: Matrix) -> Matrix:
        rows, row_bytes = matrix.shape[1], matrix.format.row_bytes(matrix.shape[2])
        count = (len(matrix.data) - rows * row_bytes) // GRANULE_BYTES + 1
        data = matrix.data.as_strided((count, rows, row_bytes), (GRANULE_BYTES, row_bytes, 1))
        return Matrix(matrix.format, (count, *matrix.shape[1:]), data)

    return MlpWeights(view(cached.gate), view(cached.up), view(cached.down))
