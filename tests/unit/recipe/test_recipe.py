import pytest
from pypinyin import lazy_pinyin

from reward_server import InputError
from reward_server.corpora import Corpus
from training.data.splits import recipe_split
from training.recipe.schema import PACKAGED_RECIPES, load_recipe


@pytest.mark.parametrize("name", [path.stem for path in PACKAGED_RECIPES.glob("*.toml")])
def test_every_packaged_recipe_loads(name):
    recipe = load_recipe(name, ["data.train=texts.txt", "reward.prompts=clips"])
    assert f"{name}-".startswith(f"{recipe.model}-")


def test_a_file_builds_on_a_packaged_recipe_and_set_has_the_last_word(tmp_path):
    (tmp_path / "texts.txt").write_text("你好")
    path = tmp_path / "mine.toml"
    path.write_text('base = "mini"\r\nseed = 3\r\n[data]\r\ntrain = "texts.txt"\r\n', "utf-8-sig")
    recipe = load_recipe(str(path), ["seed=4", "grpo.learning_rate=1e-5", "data.held_out="])
    assert (recipe.model, recipe.seed, recipe.grpo.learning_rate) == ("mini", 4, 1e-5)
    assert (recipe.data.train, recipe.data.held_out) == (str(tmp_path / "texts.txt"), None)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("minnie", [], "neither a TOML file nor one of"),
        ("mini", ["grpo.step=3"], "no setting grpo.step. Beside it are: algorithm, credit"),
        ("mini", ["grpo.steps=many"], "grpo.steps is 'many'"),
        ("mini", ["grpo.rollouts_per_text=1"], "greater than or equal to 2"),
        ("mini", ["grpo.learning_rate=nan"], "finite"),
        ("mini", ["steps"], "KEY=VALUE"),
        ("mini", ["model.size=1"], "both a value and a section"),
        ("mini", ["reward.voice_per=text"], "group, rollout"),
        ("cosyvoice2", [], "--set data.train=FILE"),
        ("cosyvoice2", ["data.train=x"], "--set reward.prompts=clips/"),
    ],
)
def test_a_mistake_is_named(name, changes, message):
    with pytest.raises(InputError, match=message):
        load_recipe(name, changes)


def test_a_newer_recipe_is_refused(tmp_path):
    (tmp_path / "new.toml").write_text("version = 2")
    with pytest.raises(InputError, match="Upgrade"):
        load_recipe(str(tmp_path / "new.toml"))


def test_held_out_texts_are_never_trained_on(tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(f"第{n}句" for n in range(50)))
    texts = recipe_split(
        load_recipe("mini", [f"data.train={tmp_path}/texts.txt", "data.held_out="])
    )
    assert (len(texts.train), len(texts.held_out)) == (45, 5)
    assert not {each.text for each in texts.train} & {each.text for each in texts.held_out}


def test_minis_held_out_sentences_sound_like_none_that_it_was_trained_or_tuned_on():
    train, development, held_out = (
        {"".join(lazy_pinyin(each.text, errors="ignore")) for each in Corpus(f"mini:{part}")}
        for part in ("train", "development", "held_out")
    )
    assert len(held_out) == 200
    assert not held_out & (train | development)
