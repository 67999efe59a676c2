"""A key that a recipe or a reward file does not have leads to the one that was meant."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reward_server import InputError, Scorer
from reward_server.files import nearest_keys, setting_keys
from training.recipe.schema import Recipe, load_recipe

KEYS = setting_keys(Recipe)


@pytest.mark.parametrize(
    ("given_key", "meant"),
    [
        ("grpo.step", "grpo.steps"),
        ("grpo.learning-rate", "grpo.learning_rate"),
        ("GRPO.Steps", "grpo.steps"),
        ("steps", "grpo.steps or sft.steps"),
        ("sampling.steps", "grpo.steps or sft.steps"),
        ("grop.stpes", "grpo.steps"),
        ("grpo.seed", "seed"),
        ("samplng.max_tokens", "sampling.max_tokens"),
        ("max_tokens", "reward.max_tokens or sampling.max_tokens"),
        ("samplng.zzz", "sampling"),
    ],
)
def test_a_recipe_suggests_the_nearest_key(given_key, meant):
    with pytest.raises(InputError) as refusal:
        load_recipe("mini", [f"{given_key}=3"])
    assert str(refusal.value).endswith(f"Did you mean {meant}?")


@pytest.mark.parametrize(
    ("content", "meant"),
    [
        ("[guard]\nenabled = false", "guards.enabled"),
        ("speaker = 0.5", "weights.speaker"),
        ('[custom.mine]\nfunction = "a:b"\nwieght = 1', "custom.mine.weight"),
    ],
)
def test_a_reward_file_suggests_the_nearest_key(tmp_path, content, meant):
    (tmp_path / "reward.toml").write_text(content)
    with pytest.raises(InputError) as refusal:
        Scorer("mini", reward=str(tmp_path / "reward.toml"))
    assert str(refusal.value).endswith(f"Did you mean {meant}?")


def test_a_key_that_is_like_no_other_gets_no_suggestion():
    with pytest.raises(InputError, match="Beside it are") as refusal:
        load_recipe("mini", ["grpo.xyzzy=3"])
    assert "Did you mean" not in str(refusal.value)


@given(st.sampled_from(KEYS))
def test_any_key_is_found_from_the_wrong_section(key):
    assert key in nearest_keys(f"xyzzy.{key.rpartition('.')[2]}", KEYS)
