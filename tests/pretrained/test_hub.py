"""Models by name, from a cache that the tests fill themselves."""

import socket

import huggingface_hub
import pytest

import numbaformer as nf
from numbaformer.pretrained import hub
from tests.pretrained.checkpoints import assert_close, make
from tests.tasks.little_data import labelled


@pytest.fixture
def cache(tmp_path, monkeypatch):
    home = tmp_path / "models--owner--tiny"
    for commit, reference, width in (("0" * 40, "main", 24), ("1" * 40, "v1", 12)):
        make(home / "snapshots" / commit, "Bert", "Model", hidden_size=width)
        (home / "refs").mkdir(exist_ok=True)
        (home / "refs" / reference).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return home


def test_a_revision_can_be_named(cache):
    widths = [nf.load(f"owner/tiny{each}").embed(["a"]).shape[1] for each in ("", "@v1", "@" + "1" * 40)]
    assert widths == [24, 12, 12]


def test_a_cache_that_another_library_filled_names_the_file_that_it_may_lack(cache):
    (absent := cache / ".no_exist" / ("0" * 40)).mkdir(parents=True)
    with pytest.raises(nf.InputError, match=r"lacks modules\.json"):
        nf.load("owner/tiny")
    (absent / "modules.json").touch()
    assert nf.load("owner/tiny").task.name == "embed"


def test_a_gated_model_gets_the_hint_to_log_in(monkeypatch):
    def refuse(*_, **__):
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(nf.InputError, match=r"is gated.*hf auth login"):
        nf.load("owner/model")


def test_a_folder_named_like_an_owner_hides_none_of_its_models(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipe = nf.train("classify", labelled(12), out="owner", from_="owner/tiny", lora=2, steps=1)
    assert nf.load("owner/tiny").task.name == "embed"
    assert_close(nf.load("owner").engine.logits([[2, 5, 3]]), pipe.engine.logits([[2, 5, 3]]))


def test_the_cache_is_used_while_the_hub_has_yet_to_answer(cache, monkeypatch):
    monkeypatch.setattr(hub.Snapshot, "_stalled_until", 0.0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(
            huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}"
        )
        assert nf.load("owner/tiny").embed(["a"]).shape == (1, 24)
        silent.settimeout(10)
        with silent.accept()[0] as request:
            assert b"owner/tiny" in request.recv(4096)
