"""dueling_carracing.py with Atari as its default task, and --games for a study over several games.

python -m experiments.atari --games Pong Breakout --seeds 0 1     or --games all, for the paper's 57
"""

import dataclasses
from pathlib import Path
from typing import Any

from dueling_toolkit.cli.arguments import make_arguments
from dueling_toolkit.cli.main import NON_TRAINING_OPTIONS, dispatch_command, make_command_parser
from dueling_toolkit.cli.parsing import CommaList, exit_on_errors
from dueling_toolkit.cli.train import execute_study, make_variant
from dueling_toolkit.tasks.atari import Atari
from experiments.atari_scores import read_paper_table


def main() -> None:
    with exit_on_errors():
        parser, *classes = make_command_parser(Atari, __doc__)
        parser.add_argument("--games", nargs="+", action=CommaList, help="run a study over these games")
        namespace = parser.parse_args()
        games = vars(namespace).pop("games", None)
        arguments = make_arguments(namespace, *classes)
        if not games:
            return dispatch_command(arguments)
        arguments.reject_options(NON_TRAINING_OPTIONS | {"grid", "game"}, "--games")
        runs: Any = [
            make_variant(arguments, {"game": game}) for game in (read_paper_table() if games == ["all"] else games)
        ]
        variants = {f"{run.settings.game}-{run.settings.agent_name}": run for run in runs}
        execute_study(dataclasses.replace(arguments, run_dir=arguments.run_dir or Path("runs", "atari")), variants, {})


if __name__ == "__main__":
    main()
