import contextlib

import pytest

from dueling_toolkit.reporting.viewer.playback import open_playback
from tests.reporting.viewer_tasks import CounterSettings, make_counter_policy


@pytest.fixture
def start_playback():
    with contextlib.ExitStack() as cleanup:

        def start(*sources, history_bytes=10**6, is_interactive=False):
            sources = [("", source) for source in sources or [make_counter_policy(length=50)]]
            return cleanup.enter_context(open_playback(sources, 5, history_bytes, is_interactive))

        yield start


def tap_keys(playback, *keys):
    for key in keys:
        playback.press_key(key)
        playback.release_key(key)


def advance_seconds(playback, seconds):
    for _ in range(int(8 * seconds)):
        playback.advance_time(1 / 8)


def get_scores(playback):
    return [playback.get_snapshot(recording).score for recording in playback.recordings]


@pytest.mark.parametrize(
    ("keys", "expected_step"), [([], 20), (["space"], 0), (["space"] * 2, 20), (["-"], 10), (["="], 40), (["-"] * 9, 2)]
)
def test_two_seconds_advance_at_the_selected_speed(start_playback, keys, expected_step):
    playback = start_playback()
    tap_keys(playback, *keys)
    advance_seconds(playback, 2)
    assert playback.step == expected_step


def test_arrows_pause_and_step_without_changing_the_episode(start_playback):
    playback = start_playback()
    tap_keys(playback, "left", "right", "right", "right", "left", "left")
    advance_seconds(playback, 1)
    assert get_scores(playback) == [1]
    tap_keys(playback, "space")
    advance_seconds(playback, 9)
    assert (playback.step, get_scores(playback), playback.is_finished) == (50, [50], True)


def test_step_back_stops_at_the_oldest_snapshot(start_playback):
    playback = start_playback(history_bytes=4000)  # two scenes beside the latest
    tap_keys(playback, *["right"] * 10, *["left"] * 10)
    assert get_scores(playback) == [8]


def test_key_repeat_applies_only_to_stepping(start_playback):
    playback = start_playback()
    for key in ["return"] * 3 + ["right"] * 3:
        playback.press_key(key)
    assert (playback.seed, playback.step) == (6, 3)


def test_restart_keeps_the_seed(start_playback):
    playback = start_playback()
    tap_keys(playback, "right", "backspace")
    assert (playback.seed, get_scores(playback), playback.is_paused) == (5, [0], False)


def test_two_policies_share_the_clock_until_both_finish(start_playback):
    playback = start_playback(make_counter_policy(length=15), make_counter_policy(length=20, fps=5.0))
    advance_seconds(playback, 1)
    assert get_scores(playback) == [10, 5]
    advance_seconds(playback, 1)
    assert (get_scores(playback), playback.is_finished) == ([15, 10], False)
    advance_seconds(playback, 3)
    assert (get_scores(playback), playback.step) == ([15, 20], 40)


def test_play_takes_the_user_action_until_tab_hands_over(start_playback):
    playback = start_playback(is_interactive=True)
    [recording] = playback.recordings
    advance_seconds(playback, 1)
    assert playback.step == 0
    tap_keys(playback, "space", "right", "right")
    assert playback.get_human_action(recording) == 2
    advance_seconds(playback, 1)
    assert get_scores(playback) == [30]
    tap_keys(playback, "tab")
    advance_seconds(playback, 1)
    assert (get_scores(playback), playback.get_human_action(recording)) == ([40], None)
    tap_keys(playback, *["left"] * 11)
    assert playback.get_human_action(recording) == 2


def test_play_without_policy_cannot_hand_over(start_playback):
    playback = start_playback(CounterSettings(), is_interactive=True)
    tap_keys(playback, "space", "tab", "right")
    advance_seconds(playback, 1)
    assert get_scores(playback) == [8]
    assert "Tab" not in dict(playback.get_key_help())
