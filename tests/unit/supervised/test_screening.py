"""Which clips are held to say something else than their transcripts."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from training.supervised.screening import is_mismatched, usual_rates

CLIPS = st.lists(
    st.tuples(st.floats(0, 3) | st.just(np.nan), st.integers(0, 80), *[st.integers(0, 2)] * 2),
    min_size=1,
    max_size=40,
)


def mismatched(rates, units, speakers, languages):
    return is_mismatched(rates, units, usual_rates(rates, speakers, languages))


@given(CLIPS)
def test_half_of_any_speaker_stays_in_any_order_and_so_does_all_that_is_unheard(clips):
    rates, _, speakers, languages = columns = np.array(clips).T
    result = mismatched(*columns)
    assert not result[np.isnan(rates)].any()
    assert np.array_equal(mismatched(*columns[:, ::-1])[::-1], result)
    for speaker, language in zip(speakers, languages, strict=True):
        own = (speakers == speaker) & (languages == language) & ~np.isnan(rates)
        assert own.sum() < 5 or result[own].mean() <= 0.5


def test_a_speaker_who_is_heard_badly_keeps_the_clips_that_another_would_lose():
    rng = np.random.default_rng(0)
    units, speakers = rng.integers(6, 40, 1200), np.repeat([0, 1], [1000, 200])
    rates = rng.binomial(units, np.where(speakers, 0.55, 0.04)) / units
    rates[:100] = rng.uniform(0.85, 1.6, 100)
    result = mismatched(rates, units, speakers, np.zeros(1200))
    assert np.flatnonzero(result).tolist() == list(range(100))
    assert mismatched(rates, units, 0 * speakers, np.zeros(1200))[1000:].mean() > 0.5


def test_a_speaker_of_one_clip_is_held_against_the_language():
    rates = np.array([0, 0, 0.1, 0, 1])
    assert mismatched(rates, np.full(5, 12), np.arange(5), np.zeros(5)).tolist() == [0, 0, 0, 0, 1]
