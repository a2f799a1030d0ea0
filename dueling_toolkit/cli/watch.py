"""The commands --watch and --play."""

from collections.abc import Sequence

from dueling_toolkit.cli.arguments import Arguments
from dueling_toolkit.common.console import print_status
from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.evaluation.policy import Policy, load_policy
from dueling_toolkit.reporting.video import write_videos
from dueling_toolkit.reporting.viewer.playback import open_playback
from dueling_toolkit.tasks.settings import Settings

HISTORY_BYTES = 200_000_000  # per policy, for stepping back: a lap of CarRacing


def load_policies(paths: Sequence[str], arguments: Arguments) -> list[tuple[str, Policy]]:
    classes = arguments.settings_class, arguments.agent_class
    return [(path, load_policy(path, *classes, **arguments.env_options)) for path in paths]


def show_window(sources: Sequence[tuple[str, Policy | Settings]], seed: int, is_interactive: bool) -> None:
    from dueling_toolkit.reporting.viewer.window import check_display, run_window

    check_display("--play needs one" if is_interactive else "add --video lap.gif")
    with open_playback(sources, seed, HISTORY_BYTES, is_interactive) as playback:
        run_window(playback)


def run_watch(arguments: Arguments) -> None:
    if len(arguments.watch) > 2:
        raise UsageError(f"--watch takes one or two policies, not {len(arguments.watch)}")
    seed = arguments.settings_class(**arguments.overrides).seed
    policies = load_policies(arguments.watch, arguments)
    if arguments.video is None:
        show_window(policies, seed, is_interactive=False)
    else:
        write_videos(policies, seed, arguments.video)
        print_status(f"video: {arguments.video}")


def run_play(arguments: Arguments) -> None:
    arguments.reject_options({"game"} if arguments.play else set(), "--play FILE, which records its own")
    settings = arguments.settings_class(**arguments.overrides)
    policies = load_policies([arguments.play] if arguments.play else [], arguments)
    show_window(policies or [("", settings)], settings.seed, is_interactive=True)
