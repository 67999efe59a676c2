"""Our search for the likeliest words, against jieba's own."""

import random

from paths import DATA

from reward_server.text.mandarin import segmenter


def test_it_splits_where_jieba_does():
    theirs = segmenter.jieba.Tokenizer()
    theirs.FREQ, theirs.total = theirs.gen_pfdict(theirs.get_dict_file())
    theirs.initialized = True
    text = (DATA / "zh_sentences.txt").read_text("utf-8")
    characters = [each for each in text if "\u4e00" <= each <= "\u9fff" and each != "著"]
    rng = random.Random(0)
    for _ in range(2000):
        start = rng.randrange(len(characters))
        run = characters[start : start + rng.randint(0, 30)]
        for _ in range(rng.randint(0, 3)):
            # A repeated character makes ties, and jieba sets the rarest apart.
            odd = rng.choice([rng.choice(characters) * rng.randint(1, 5), *"〇㐀龦鿖𠀀"])
            run.insert(rng.randint(0, len(run)), odd)
        han = "".join(run)
        pieces = theirs.cut(han, HMM=False)
        words = [word for piece in pieces for word in segmenter._known_words(piece)]
        assert segmenter.segment(han) == words
