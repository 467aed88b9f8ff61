"""The CPU pool, with this test in the GPU's place at the mailbox."""

import time
from types import SimpleNamespace

import torch

from stages.experts.host import HostExperts
from stages.experts.pool import CpuPool
from stages.kernels.operands import ANSWERED, ASKED, ROWS, MlpWeights
from stages.kernels.reference import Kernels
from stages.weights.spec import MoeSpec
from tests.support.blocks import random_packed

CPU = torch.device("cpu")


def answer(pool, x, chosen, shares):
    box, rows = pool.mailbox, len(x)
    box.x[:rows], box.chosen[:rows], box.shares[:rows], box.words[ROWS] = x, chosen, shares, rows
    box.words[ASKED] += 1
    while box.words[ANSWERED] != box.words[ASKED]:
        time.sleep(0)
    return box.out[:rows].clone()


def test_any_team_gives_what_one_thread_gives_and_is_sent_home(monkeypatch):
    monkeypatch.setattr("stages.experts.pool.dismiss_team", lambda: None)
    shapes = (6, 256, 512), (6, 256, 512), (6, 512, 256)
    host = HostExperts([random_packed("Q4_K", shape, seed) for seed, shape in enumerate(shapes)])
    spec = SimpleNamespace(moe=MoeSpec(experts=6, experts_used=2, expert_width=256), width=512)
    alone, team = (CpuPool([host], spec, CPU, threads) for threads in (1, 4))
    reference, generator = Kernels(CPU, exact=True), torch.Generator().manual_seed(0)
    weights = MlpWeights(*map(reference.place, host.stacks))
    assert team.seconds_an_expert() > 0
    for rows in (1, 2, 5, 16) * 3:
        x = torch.randn((rows, 512), generator=generator)
        shares, chosen = torch.rand((rows, 6), generator=generator).topk(2)
        ours = (chosen != 0) | (torch.arange(2) == 0)  # the GPU has the rest
        with alone, team:
            got, same = (answer(p, x, chosen.where(ours, -1), shares) for p in (team, alone))
        expected = reference.experts(x, chosen, shares * ours, weights)
        assert torch.equal(got, same)
        assert (got - expected).norm() < 0.03 * expected.norm()
    team._helpers.shutdown()
