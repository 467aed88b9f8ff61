"""Memory plans for cards that are not here."""

import os

from stages.probe import Hardware, Memory
from stages.weights.checkpoint import open_checkpoint
from strata.bench.synthetic import PRESETS, writer
from strata.bench.synthetic.tensors import list_tensors
from strata.cluster.fitter import Device
from strata.cluster.mtp import find_mtp
from strata.cluster.plan import make_plan
from strata.cluster.vision import find_vision
from strata.settings import resolve

MIB, GIB = 1 << 20, 1 << 30
CONTEXT_BYTES = 500 * MIB


def hollow_flash_next(folder):
    """The full-size model's header, in a sparse file."""
    path, preset = folder / "flash-next.gguf", PRESETS["qwen3.8-flash-next"]
    os.truncate(path, writer._write_header(path, preset, list_tensors(preset))[-1])
    return open_checkpoint(path)


def plan_for(checkpoint, flags, card_gib=80, ram_gib=128, tower=None):
    """`ram_gib` is a number, or a list that gives each stage a node of its own."""
    words = [str(checkpoint.path), "--devices", "0", *flags.split()]
    config = resolve(words, {}).for_model(checkpoint.spec)
    config, block = find_mtp(config, checkpoint, download=False)
    if tower is None:
        config, tower = find_vision(config, checkpoint, download=False)
    names, apart = config.settings.devices, isinstance(ram_gib, list)
    rams = [Memory(gib * GIB, gib * GIB) for gib in (ram_gib if apart else [ram_gib])]

    def device(name, node):
        if name == "cpu":
            return Device(name, Hardware("cpu", 50 * 10**9), rams[node], node)
        free_bytes = card_gib * GIB - names.count(name) * CONTEXT_BYTES
        memory = Memory(free_bytes, card_gib * GIB, CONTEXT_BYTES)
        return Device(name, Hardware("card", 10**12), memory, node)

    devices = [device(name, stage * apart) for stage, name in enumerate(names)]
    return make_plan(checkpoint, block, config, devices, rams, tower)
