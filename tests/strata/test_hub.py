"""The real Hugging Face client, against a small hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from stages.errors import ModelError
from stages.weights.checkpoint import open_checkpoint
from stages.weights.gguf_file import read_gguf
from strata.bench.synthetic import PRESETS, write_gguf
from strata.hub import find_local_model, locate_model, locate_mtp, locate_vision
from tests.support.vision import gguf_with_image_token, random_tower, write_mmproj
from tests.support.weights import write_tensors

COMMIT = "c0ffee" * 6 + "0000"
CLIENT = """
import json, sys
from strata.hub import ModelError, locate_model
for name in sys.argv[1:]:
    try:
        print(json.dumps(str(locate_model(name))))
    except ModelError as error:
        print(json.dumps(str(error)))
"""
MTP_CLIENT = """
import json, sys
from stages.weights.checkpoint import open_checkpoint
from strata.hub import ModelError, locate_model, locate_mtp
for name in sys.argv[1:]:
    try:
        print(json.dumps(str(locate_mtp(name, open_checkpoint(locate_model(name)), download=True))))
    except ModelError as error:
        print(json.dumps(str(error)))
"""
VISION_CLIENT = """
import json, sys
from stages.weights.checkpoint import open_checkpoint
from strata.hub import locate_model, locate_vision
for name in sys.argv[1:]:
    tower = locate_vision(name, open_checkpoint(locate_model(name)), download=True)
    print(json.dumps(tower and tower.path.name))
"""
SPLIT = [f"UD-Q4_K_XL/M-UD-Q4_K_XL-0000{number}-of-00002.gguf" for number in (1, 2)]
QUANTS = [
    *SPLIT,
    *("M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-MTP-UD-IQ3_S.gguf", "M.BF16.gguf", "M-Q8_0.gguf"),
    *("mmproj-F16.gguf", "MTP/M-Q8_0.gguf", "mtp-M-Q8_0.gguf", "engram/M-engram-Q8_0.gguf"),
    *("imatrix_x.gguf", "small/M-Q2_K.gguf", "large/M-Q2_K.gguf", "config.json"),
]
CHECKPOINT = {
    "config.json": '{"model_type": "llama"}',
    "tokenizer.json": "{}",
    "chat_template.jinja": "template",
    "preprocessor_config.json": "{}",
    "model.safetensors.index.json": '{"weight_map": {"a": "model.safetensors-1-of-1.safetensors"}}',
    "model.safetensors-1-of-1.safetensors": "weights",
}
REPOS = {
    "o/quants": {name: name for name in QUANTS},
    "o/single": {"only[1].gguf": "weights"},
    "o/plain": CHECKPOINT | dict.fromkeys(("consolidated.safetensors", "x.py", "m.gguf"), "no"),
    "o/fp8": CHECKPOINT
    | {"config.json": '{"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}'},
    "o/huge": {"huge-F16.gguf": "claims a petabyte"},
}


def etag(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path = unquote(urlsplit(self.path).path)
        owner, name, *rest = [*path.removeprefix("/api/models").split("/")[1:], "", ""]
        repo = f"{owner}/{name}"
        if repo not in REPOS:
            return 404, {"X-Error-Code": "GatedRepo" if name == "gated" else "RepoNotFound"}, ""
        files = REPOS[repo]
        sizes = {name: 10**15 if "huge" in name else len(text) for name, text in files.items()}
        if rest[0] == "resolve":
            text = files[path.split("/", 5)[5]]
            return 200, {"ETag": etag(text), "X-Repo-Commit": COMMIT}, text
        if rest[0] == "tree":
            tree = [
                {"type": "file", "path": name, "size": size, "oid": etag(files[name])}
                for name, size in sizes.items()
            ]
            return 200, {}, json.dumps(tree)
        siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
        return 200, {}, json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings})

    def do_GET(self):
        self.server.requests.append(self.path)
        status, headers, body = (503, {}, "") if self.server.down else self.answer()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body.encode("latin-1"))

    do_HEAD = do_GET


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`hub.locate(*names)` gives paths or messages, from a process that knows no other hub."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.down = [], False
    environ = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
    environ |= {"no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def locate(*names, client=CLIENT):
        output = subprocess.check_output([sys.executable, "-c", client, *names], env=environ)
        return [json.loads(line) for line in output.splitlines()]

    def cached(repo):
        snapshot = tmp_path / f"hub/models--o--{repo}/snapshots/{COMMIT}"
        return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}

    server.locate, server.cached = locate, cached
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_quant_picks_its_files_and_no_others(hub):
    chosen = {
        "ud-q4_k_xl": SPLIT[0],
        "UD-Q4_K_M": "M-UD-Q4_K_M.gguf",
        "Q4_K_M": "M-Q4_K_M.gguf",  # although a near match is in the cache by now
        "IQ3_S": "M-MTP-UD-IQ3_S.gguf",
        "Q8_0": "M-Q8_0.gguf",
        "bf16": "M.BF16.gguf",
        "small/M-Q2_K": "small/M-Q2_K.gguf",
    }
    *paths, single = hub.locate(*(f"o/quants:{quant}" for quant in chosen), "o/single")
    assert [Path(path).read_text() for path in paths] == list(chosen.values())
    assert hub.cached("quants") == {*chosen.values(), *SPLIT}
    assert Path(single).name == "only[1].gguf"


def test_a_checkpoint_takes_only_what_it_needs(hub):
    assert find_local_model("o/plain") is None
    (folder,) = hub.locate("o/plain")
    assert hub.cached("plain") == set(CHECKPOINT)
    assert find_local_model("o/plain") == Path(folder)


def test_refusals_come_before_any_weights(hub):
    causes = {
        "o/quants:F16": "no GGUF model matching 'F16'. Give o/quants:QUANT with one of: BF16, "
        "Q4_K_M, Q8_0, UD-IQ3_S, UD-Q4_K_M, UD-Q4_K_XL, large/M-Q2_K, small/M-Q2_K",
        "o/quants:Q2_K": "one of: large/M-Q2_K, small/M-Q2_K",
        "o/quants": "several GGUF models",
        "o/fp8": "'FP8'",
        "o/huge": "needs 1000000.0 GB more",
        "o/gated": "is gated",
        "o/absent": "neither a path here nor a model",
    }
    for message, cause in zip(hub.locate(*causes), causes.values(), strict=True):
        assert cause in message
    assert not [path for path in hub.requests if path.endswith((".gguf", ".safetensors"))]


def test_the_cache_serves_without_the_hub(hub):
    names = "o/plain", "o/quants:UD-Q4_K_XL", "o/quants:IQ3_S"
    paths = hub.locate(*names)
    hub.requests.clear()
    assert hub.locate(*names[:2]) == paths[:2] and not hub.requests

    hub.down = True
    Path(paths[1]).with_name(Path(SPLIT[1]).name).unlink()  # as after an interrupted download
    assert find_local_model(names[1]) is None
    incomplete, near_match = hub.locate(*names[1:])
    assert "could not be downloaded" in incomplete and near_match == paths[2]
    hub.down = False
    assert hub.locate(names[1]) == [paths[1]] and hub.cached("quants") >= set(SPLIT)


@pytest.mark.parametrize(
    "name", ["", "model", "./a", "/a/b", "~/no/such", "a/b/c", "a/b.gguf", "models/b", "a/b\0"]
)
def test_a_missing_path_is_not_looked_up(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("strata.hub._download", lambda *_: pytest.fail("asked the hub"))
    (tmp_path / "models").mkdir()
    with pytest.raises(ModelError, match="does not exist"):
        locate_model(name)


def test_a_path_that_exists_is_taken_as_it_is(tmp_path):
    path = tmp_path / "odd:name.gguf"
    path.touch()
    assert locate_model(str(path)) == find_local_model(str(path)) == path


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """The bytes of a model without its MTP block, and of a file with only the block."""
    folder = tmp_path_factory.mktemp("parts")
    preset = replace(PRESETS["qwen3.6-small"].tiny(), layers=1, experts=4)
    write_gguf(folder / "trunk", replace(preset, mtp=False), threads=2)
    write_gguf(folder / "whole", preset, threads=2)
    block = {n: t for n, t in read_gguf(folder / "whole").tensors.items() if "blk.1." in n}
    write_tensors(folder / "block", preset.arch, block)
    return (folder / "trunk").read_bytes(), (folder / "block").read_bytes()


def test_an_mtp_file_beside_the_model(parts, tmp_path):
    (trunk, block), model = parts, tmp_path / "Q4/m.gguf"
    for folder in ("Q4/MTP", "MTP"):
        (tmp_path / folder).mkdir(parents=True)
    model.write_bytes(trunk)
    (tmp_path / "Q4/unrelated.gguf").write_bytes(block)
    (tmp_path / "Q4/mtp-cut-shared-Q8_0.gguf").write_bytes(block[:-100])
    checkpoint = open_checkpoint(model)
    assert locate_mtp(str(model), checkpoint, download=True) is None
    better_and_better = (
        "MTP/m-BF16.gguf",
        "Q4/mtp-m-Q8_0.gguf",
        "Q4/MTP/mtp-m-shared-Q4_K_M.gguf",
        "MTP/mtp-m-shared-Q8_0.gguf",
    )
    for name in better_and_better:
        (tmp_path / name).write_bytes(block)
        assert locate_mtp(str(model), checkpoint, download=False) == tmp_path / name


def test_an_mtp_file_from_the_models_repository(parts, hub, monkeypatch):
    trunk, block = (part.decode("latin-1") for part in parts)
    best, model = "MTP/mtp-M-shared-Q8_0.gguf", {"Q4/M-Q4_K_M.gguf": trunk}
    extras = {
        "drafts": dict.fromkeys((best, "mtp-M-Q8_0.gguf", "MTP/mtp-M-shared-Q4_K_M.gguf"), block),
        "bare": {},
        "wrong": {"mtp-M.gguf": "not a GGUF"},
        "full": {"mtp-huge.gguf": "claims a petabyte"},
    }
    for name, files in extras.items():
        monkeypatch.setitem(REPOS, f"o/{name}", model | files)
    checkpoint = open_checkpoint(Path(hub.locate("o/drafts")[0]))
    assert locate_mtp("o/drafts", checkpoint, download=False) is None
    found, bare, wrong, full = hub.locate(*(f"o/{name}" for name in extras), client=MTP_CLIENT)
    assert found.endswith(best) and hub.cached("drafts") == {best, *model}
    assert bare == wrong == "None" and "needs 1000000.0 GB more" in full
    assert locate_mtp("o/drafts", checkpoint, download=False) == Path(found)

    hub.down = True
    assert hub.locate("o/drafts:Q4_K_M", "o/bare:Q4_K_M", client=MTP_CLIENT) == [found, "None"]


def test_an_mmproj_from_the_models_repository(hub, monkeypatch, tmp_path):
    model = {
        "a/M-Q4_K_M.gguf": gguf_with_image_token(tmp_path / "m").read_bytes().decode("latin-1")
    }
    tower = write_mmproj(tmp_path / "tower", random_tower(out_hidden_size=512)).read_bytes()
    towers = dict.fromkeys(("mmproj-F32.gguf", "mmproj-BF16.gguf"), tower.decode("latin-1"))
    monkeypatch.setitem(REPOS, "o/sees", model | towers)
    monkeypatch.setitem(REPOS, "o/blind", model)
    assert hub.locate("o/sees", "o/blind", client=VISION_CLIENT) == ["mmproj-BF16.gguf", None]
    assert hub.cached("sees") == {"mmproj-BF16.gguf", *model}
    checkpoint = open_checkpoint(find_local_model("o/sees"))
    assert locate_vision("o/sees", checkpoint, download=False).path.name == "mmproj-BF16.gguf"
