"""The command --watch."""

from dueling_toolkit.cli.arguments import Arguments
from dueling_toolkit.common.console import print_status
from dueling_toolkit.evaluation.policy import load_policy
from dueling_toolkit.reporting.video import show_episode, write_video


def run_watch(arguments: Arguments) -> None:
    seed = arguments.settings_class(**arguments.overrides).seed
    policy = load_policy(arguments.watch[0], arguments.settings_class, arguments.agent_class)
    if arguments.video is None:
        show_episode(policy, seed)
    else:
        write_video(policy, seed, arguments.video)
        print_status(f"video: {arguments.video}")
