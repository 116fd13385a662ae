"""Text that is fit to publish: readers send us their runs, and a path names its owner."""

import json
import re
from pathlib import Path

_FOLDERS = re.compile(r"(?<![\w.:/)\]])(?:~|[A-Z]:)?[/\\](?:[^\s/\\'\"]+[/\\])+")
"""Those of an absolute path. An address, or an operation such as jit(f)/while/body, is no path."""


def without_home(text: str) -> str:
    """With "~" for the home folder, however that is spelt in plain text or in JSON."""
    homes = {str(home) for home in (Path.home(), Path.home().resolve()) if home.name}
    spellings = homes | {json.dumps(home)[1:-1] for home in homes}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]/){re.escape(spelling)}(?!\w)", "~", text)
    return text


def without_paths(text: str) -> str:
    """For flags, errors and logs: "/scratch/ada/model.py" becomes ".../model.py"."""
    return _FOLDERS.sub(".../", without_home(text))
