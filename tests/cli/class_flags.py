"""The flags that name the classes in user_classes.py."""

from pathlib import Path

USER_FILE = Path(__file__).with_name("user_classes.py")
SETTINGS_FLAGS = ("--settings-class", f"{USER_FILE}:BonusSettings")
CLASS_FLAGS = (*SETTINGS_FLAGS, "--agent-class", f"{USER_FILE}:BonusAgent")
