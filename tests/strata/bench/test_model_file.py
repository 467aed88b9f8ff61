import pytest
from rich.console import Console

from stages.errors import ModelError
from strata.bench.model_file import provide_synthetic


def provide(path, skew=0.0):
    provide_synthetic(str(path), "qwen3.6-35b-a3b", True, skew, Console(quiet=True))
    return path.stat().st_mtime_ns


def test_only_the_same_arguments_reuse_and_only_a_synthetic_file_is_replaced(tmp_path):
    path = tmp_path / "new" / "m.gguf"
    first = provide(path)
    assert provide(path) == first
    assert provide(path, skew=0.35) != first

    real = path.read_bytes().replace(b"(random weights)", b"(learnt weights)")
    path.write_bytes(real)
    with pytest.raises(ModelError, match="not a synthetic model"):
        provide(path)
    assert path.read_bytes() == real


def test_another_skew_is_patched_in_and_gives_the_bytes_of_a_new_file(tmp_path):
    patched, new = tmp_path / "a.gguf", tmp_path / "b.gguf"
    provide(patched)
    with patched.open("rb") as before:  # a new file would leave this one as it was
        provide(patched, skew=0.35)
        provide(new, skew=0.35)
        assert before.read() == new.read_bytes()


def test_another_kind_of_file_is_kept(tmp_path):
    path = tmp_path / "m.gguf"
    path.write_text("notes")
    with pytest.raises(ModelError, match="not a synthetic model"):
        provide(path)
    assert path.read_text() == "notes"
