"""Each folder of the source imports only from those below it, so there are no circles."""

import re
from pathlib import Path

SOURCE = Path(__file__).parent.parent / "src"
LAYERS = [
    *("model", "runtime", "json", "meter", "lookup", "schema", "merge", "format"),
    *("delta", "sink", "source", "pipeline", "cli", "lambda", "bin"),
]


def test_a_folder_imports_only_from_those_below_it():
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} == set(LAYERS)
    upward = {
        f"{path.relative_to(SOURCE)} imports {name}"
        for level, folder in enumerate(LAYERS)
        for path in (SOURCE / folder).rglob("*.rs")
        for name in re.findall(r"\bcrate::(\w+|\{)", path.read_text())
        if name not in LAYERS[: level + 1]
    }
    assert not upward
