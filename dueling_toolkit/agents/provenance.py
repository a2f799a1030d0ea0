"""Which code a run uses: the script's definitions that were replaced, and a hash of each source.

`python -m dueling_toolkit.agents.provenance` records the script as unedited, after a change to the project's own copy.
"""

import ast
import contextlib
import hashlib
import inspect
import json
import site
import sys
from pathlib import Path
from typing import Any

from dueling_carracing import Agent
from dueling_toolkit.checkpoints.records import CodeRecord, Header
from dueling_toolkit.common.user_code import SCRIPT_NAME, capture_script

PACKAGE_DIRECTORY = Path(__file__).parent.parent
HASHES_PATH = Path(__file__).with_name("script_hashes.json")
LIBRARY_DIRECTORIES = (sys.prefix, sys.base_prefix, site.getusersitepackages(), *site.getsitepackages())


def hash_source(source: bytes) -> str:
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:12]


def hash_code(code: CodeRecord) -> str:
    """Return one hash of the script and the user's classes."""
    digests = [digest for name, digest in code["sources"].items() if name.startswith(("class ", SCRIPT_NAME))]
    return hash_source("".join(digests).encode())


def hash_definitions(source: bytes) -> dict[str, str]:
    """Return a hash of each function and method, by name. Other statements count as their class's or the module's."""
    lines, texts = source.splitlines(), dict[str, bytes]()
    for statement in ast.parse(source).body:
        is_class = isinstance(statement, ast.ClassDef)
        for node in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            names = [getattr(owner, "name", "") for owner in ([statement, node] if is_class else [node])]
            name = ".".join(filter(None, names)) or "module-level code"
            texts[name] = texts.get(name, b"") + b"".join(lines[node.lineno - 1 : node.end_lineno])
    return {name: hash_source(text) for name, text in texts.items()}


def read_class_source(cls: type) -> bytes:
    """Return the file that defines `cls`, or for a notebook's class the source of its methods."""
    with contextlib.suppress(OSError, TypeError):
        return Path(inspect.getfile(cls)).read_bytes()
    with contextlib.suppress(OSError):
        return "".join(map(inspect.getsource, filter(inspect.isfunction, vars(cls).values()))).encode()
    return b""


def read_user_modules() -> dict[str, bytes]:
    """Return every imported module that is neither a library nor this project, by file name."""
    sources = {}
    for name, module in list(sys.modules.items()):
        path = Path(inspect.getattr_static(module, "__file__", None) or "")
        is_excluded = name.partition(".")[0] in ("__main__", "__mp_main__", SCRIPT_NAME, PACKAGE_DIRECTORY.name)
        if not (is_excluded or str(path).startswith(LIBRARY_DIRECTORIES)) and path.is_file():
            sources[f"{name}.py" if "." in name or path.stem == "__init__" else path.name] = path.read_bytes()
    return sources


def find_changed_sources(recorded: Header, code: CodeRecord) -> list[str]:
    """Format 3 and earlier recorded no sources."""
    previous = recorded["code"]["sources"] if "code" in recorded else {}
    return [name for name, digest in code["sources"].items() if previous.get(name, digest) != digest]


def describe_code(settings_class: Any, agent_class: type[Agent]) -> CodeRecord:
    """`sources` covers the script, this package, and the user's classes and the modules that they can call."""
    script, unedited = capture_script().text, json.loads(HASHES_PATH.read_bytes())
    overridden = [name for name, digest in hash_definitions(script).items() if unedited.get(name) != digest]
    for name, method in inspect.getmembers(agent_class, callable):
        if name in vars(Agent) and (method is not vars(Agent)[name] or method.__qualname__ != f"Agent.{name}"):
            overridden.append(f"Agent.{name}")
    if not settings_class.make_network.__module__.startswith(f"{PACKAGE_DIRECTORY.name}."):
        overridden.append("make_network")
    package = b"".join(path.read_bytes() for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")))
    sources = {f"{SCRIPT_NAME}.py": script, PACKAGE_DIRECTORY.name: package}
    user_classes = [
        cls
        for cls in (*agent_class.__mro__, *settings_class.__mro__)
        if cls.__module__.partition(".")[0] not in ("builtins", SCRIPT_NAME, PACKAGE_DIRECTORY.name)
    ]
    if overridden or user_classes or hasattr(settings_class, "env_id"):
        sources |= {f"class {cls.__name__}": read_class_source(cls) for cls in user_classes} | read_user_modules()
    hashes = {name: hash_source(source) for name, source in sources.items()}
    return CodeRecord(overridden=sorted(set(overridden)), sources=hashes)


if __name__ == "__main__":
    HASHES_PATH.write_text(json.dumps(hash_definitions(capture_script().text), indent=1) + "\n")
