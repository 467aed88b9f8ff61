import shutil

import pytest

from stages.weights.checkpoint import open_checkpoint
from strata.cluster.mtp import find_mtp
from strata.settings import SettingsError, resolve
from tests.support.models import write_random_checkpoint


@pytest.fixture(scope="module")
def whole(random_checkpoint):
    return random_checkpoint("qwen3_5")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("bare"), "qwen3_5", mtp=False)


def find(model, *flags):
    """The block's path, and the lines that the log gets."""
    checkpoint = open_checkpoint(model)
    config = resolve([str(model), *map(str, flags)], {}).for_model(checkpoint.spec)
    config, block = find_mtp(config, checkpoint, download=True)
    assert (config.settings.mtp is None) == (block is None)
    return block and block.path, [str(c) for c in config.changes if c.reason and c.name == "mtp"]


def test_a_block_is_found_in_the_model_or_at_the_path(whole, bare):
    assert find(whole, "--strict") == find(whole, "--strict", "--mtp") == (whole, [])
    assert find(bare, "--strict", "--mtp", whole) == (whole, [])


def test_the_model_s_own_block_wins(whole, tmp_path):
    other = shutil.copytree(whole, tmp_path / "other")
    line = f"--mtp {other} is without effect on a model with its own MTP block, using {whole}"
    assert find(whole, "--mtp", other) == (whole, [line])


def test_no_block_is_said_once_and_is_an_adjustment_only_if_one_was_asked_for(bare):
    line = "--mtp is settled as none: not found in or beside the model, so only lookup can draft"
    assert find(bare, "--strict") == (None, [line])
    with pytest.raises(SettingsError, match="--mtp auto is not found"):
        find(bare, "--strict", "--mtp")


@pytest.mark.parametrize("name", ["absent.gguf", "mtp.bin", "", "~nobody-at-all/x"])
def test_a_wrong_path_is_said_and_ends_nothing(bare, tmp_path, name):
    (tmp_path / "mtp.bin").write_bytes(b"converted")
    path = name if name.startswith("~") else tmp_path / name
    block, (line,) = find(bare, "--mtp", path)
    assert block is None
    assert line.startswith(f"--mtp {path} is not usable (") and line.endswith("using none")
