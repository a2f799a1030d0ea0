"""Generate lab.ipynb from lab.md, the one source of the exercises and their solutions.

python notebooks/build.py                     rewrite lab.ipynb
python notebooks/build.py solutions.ipynb     write the solved notebook
"""

import json
import re
import sys
from pathlib import Path

SOURCE_PATH = Path(__file__).with_name("lab.md")
CODE_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SOLUTION = re.compile(r"^( *)# BEGIN SOLUTION: ([^\n]*)\n(.*?)^ *# END SOLUTION\n", re.MULTILINE | re.DOTALL)
METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}


def build_notebook(is_solved: bool) -> str:
    """Return the notebook's JSON. Each Python block of the source is a code cell, and the text between is Markdown."""
    cells = []
    for index, text in enumerate(CODE_BLOCK.split(SOURCE_PATH.read_text(encoding="utf-8"))):
        source = SOLUTION.sub(r"\3" if is_solved else r'\1raise NotImplementedError("\2")\n', text).strip()
        cell = {"cell_type": "markdown", "id": f"cell-{index}", "metadata": {}, "source": source.splitlines(True)}
        if index % 2:
            cell |= {"cell_type": "code", "execution_count": None, "outputs": []}
        if source:
            cells.append(cell)
    notebook = {"cells": cells, "metadata": METADATA, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, indent=1, ensure_ascii=False) + "\n"


if __name__ == "__main__":
    output_path = Path(sys.argv[1]) if sys.argv[1:] else SOURCE_PATH.with_suffix(".ipynb")
    output_path.write_text(build_notebook(is_solved=bool(sys.argv[1:])), encoding="utf-8", newline="\n")
