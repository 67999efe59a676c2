import os
import shutil
import zipfile

import pytest
import torch

from reward_server import InputError
from reward_server.asr.sensevoice.network import SenseVoice
from reward_server.families.cosyvoice.checkpoint import load_checkpoint
from reward_server.families.cosyvoice.config import read_config
from reward_server.families.cosyvoice.decoder import CosyVoiceDecoder
from reward_server.files import read_checkpoint
from reward_server.settings import MINI


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MINI / "cosyvoice2", tmp_path / "model")


def rewrite(path, change):
    state = torch.load(path, weights_only=True)
    torch.save(change(state), path)


def test_a_trainers_checkpoint_loads_like_a_released_one(folder):
    def as_saved_in_training(state):
        renamed = {
            "generator."
            + key.replace("weight_g", "parametrizations.weight.original0").replace(
                "weight_v", "parametrizations.weight.original1"
            ): tensor
            for key, tensor in state.items()
        }
        return renamed | {"epoch": 3, "step": 100}

    expected = CosyVoiceDecoder.load(folder).state_dict()
    rewrite(folder / "hift.pt", as_saved_in_training)
    torch.testing.assert_close(CosyVoiceDecoder.load(folder).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["zip", "compressed", "older"])
def test_a_checkpoint_of_any_form_is_mapped_to_its_own_numbers(form, tmp_path):
    path, state = tmp_path / "model.pt", {"a": torch.arange(999.0), "b": torch.ones(9)}
    torch.save(state, path, _use_new_zipfile_serialization=form != "older")
    if form == "compressed":
        with zipfile.ZipFile(path) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    torch.testing.assert_close(read_checkpoint(path, mapped=True), state, rtol=0, atol=0)


def test_loading_draws_nothing_and_keeps_no_view_of_the_file(folder):
    def tensors(model):
        return dict([*model.named_parameters(), *model.named_buffers()])

    drawn, path = CosyVoiceDecoder(read_config(folder)), folder / "flow.pt"
    load_checkpoint(drawn.flow, path)
    load_checkpoint(drawn.hift, folder / "hift.pt")
    expected = {name: tensor.clone() for name, tensor in tensors(drawn).items()}
    torch.save(torch.load(path, weights_only=True), path)  # Mini's own is compressed.
    random_state = torch.get_rng_state()
    decoder = CosyVoiceDecoder.load(folder)
    assert torch.equal(torch.get_rng_state(), random_state)
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(tensors(decoder), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != "encoder_proj.bias"}, "1 missing"),
        (lambda s: s | {"extra": torch.zeros(1)}, "1 unexpected"),
        (lambda s: s | {"encoder_proj.bias": torch.zeros(1)}, r"is \[1\], not \[80\]"),
    ],
)
def test_loading_is_strict(folder, change, message):
    rewrite(folder / "flow.pt", change)
    with pytest.raises(InputError, match=message):
        CosyVoiceDecoder.load(folder)


def test_the_recogniser_loads_strictly_too(tmp_path):
    folder = shutil.copytree(MINI / "sensevoice", tmp_path / "asr")
    rewrite(folder / "model.pt", lambda s: {k: v for k, v in s.items() if k != "embed.weight"})
    with pytest.raises(InputError, match=r"missing \(embed.weight"):
        SenseVoice.load(folder, torch.device("cpu"), half=False)


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", None])
def test_a_damaged_checkpoint_is_named(folder, content):
    path = folder / "flow.pt"
    path.write_bytes(path.read_bytes()[:9999] if content is None else content)
    with pytest.raises(InputError, match=r"flow\.pt is not a checkpoint"):
        CosyVoiceDecoder.load(folder)


def test_neither_a_checkpoint_nor_the_yaml_runs_code(folder, tmp_path):
    marker = tmp_path / "ran"

    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    torch.save({"weight": Makes()}, folder / "flow.pt")
    with (folder / "cosyvoice2.yaml").open("a") as yaml:
        yaml.write(f"\nside_effect: !apply:os.mkdir [{marker}]\n")
    with pytest.raises(InputError, match="never run"):
        CosyVoiceDecoder.load(folder)
    assert not marker.exists()


def test_a_setting_that_would_load_but_sound_wrong_is_refused(folder):
    path = folder / "cosyvoice2.yaml"
    path.write_text(path.read_text().replace("t_scheduler: cosine", "t_scheduler: linear"))
    with pytest.raises(InputError, match="t_scheduler is 'linear'"):
        read_config(folder)
