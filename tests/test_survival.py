"""Runs that are killed, or that lose their reward server."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from safetensors.torch import load_file

from reward_server.serving.launch import free_ports, running_server

SETTINGS = ["device=cpu", "grpo.steps=7", "grpo.texts_per_step=2", "grpo.checkpoint_every=2"]
SETTINGS += ["data.held_out_texts=2"]


@contextmanager
def training(output, url, *changes):
    flags = [f"--set={change}" for change in (*SETTINGS, f"reward.url={url}", *changes)]
    command = [sys.executable, "-m", "training", "train", "mini", f"--output={output}", *flags]
    with output.with_suffix(".log").open("w") as log, subprocess.Popen(command, stderr=log) as run:
        try:
            yield run
        finally:
            run.kill()


def metrics(output):
    path = output / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [(row["step"], row["reward"], row["unscored_share"]) for row in map(json.loads, lines)]


def wait_for_step(run, output, step):
    while len(metrics(output)) < step:
        assert run.poll() is None, output.with_suffix(".log").read_text()
        time.sleep(0.02)


@pytest.fixture(scope="module")
def undisturbed(server, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed") / "run"
    with training(output, server[0].url) as run:
        assert run.wait() == 0, output.with_suffix(".log").read_text()
    assert [step for step, _, _ in metrics(output)] == [1, 2, 3, 4, 5, 6, 7]
    return output


def test_a_killed_run_ends_as_if_nothing_had_happened(server, undisturbed, tmp_path):
    output = tmp_path / "run"
    with training(output, server[0].url) as run:
        wait_for_step(run, output, 3)
    with (output / "metrics.jsonl").open("a") as torn:
        torn.write('{"step": 4, "rew')
    with training(output, server[0].url) as run:
        assert run.wait() == 0
    assert "Resuming from step" in output.with_suffix(".log").read_text()
    assert metrics(output) == metrics(undisturbed)
    ours, theirs = (load_file(run / "policy/model.safetensors") for run in (output, undisturbed))
    assert all(ours[key].equal(theirs[key]) for key in theirs)
    assert len(list((output / "checkpoints").iterdir())) == 2


def test_a_restart_costs_nothing_and_a_longer_outage_saves_and_stops(server, undisturbed, tmp_path):
    patient, hasty, ports = tmp_path / "patient", tmp_path / "hasty", free_ports(3)
    flags, log = ["--model=mini", "--device=cpu", "--model-name=reward"], tmp_path / "server.log"
    rare = "grpo.checkpoint_every=100"
    with (
        running_server(flags, log, ports=ports) as first,
        training(patient, first.url) as waiting,
        training(hasty, first.url, "reward.patience=0", "grpo.steps=30", rare) as stopping,
    ):
        wait_for_step(waiting, patient, 1)
        wait_for_step(stopping, hasty, 1)
        first.process.terminate()
        assert stopping.wait() == 1
        with running_server(flags, log, ports=ports):
            assert waiting.wait() == 0
    assert "Waiting up to" in patient.with_suffix(".log").read_text()
    assert metrics(patient) == metrics(undisturbed)
    done = len(metrics(hasty))
    assert f"saved at step {done}" in hasty.with_suffix(".log").read_text()
    assert (hasty / f"checkpoints/step-{done}/optimizer.pt").is_file()
