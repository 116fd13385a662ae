"""Text that is fit to publish: readers send us their runs, and a path names its owner."""

import json
import re
from pathlib import Path, PurePath

_START = r"(?:file://|(?<![\w.:/)\]])(?:~|[A-Za-z]:)?)[/\\]+"
_FOLDER = r"""(?:
    # A name goes on until a flag, another path, an address, or the colon before a cause.
    (?! \ --|\ [/\\~]|\ [A-Za-z]:[/\\]|\ ?\w+://|:\  )
    # An apostrophe is part of it as in "Ada's files", and else is a closing quote.
    (?: [^/\\'"\n] | (?<=\w)'(?=[\w ]*[/\\]) )
)+"""
_FOLDERS = re.compile(rf"{_START}(?!\ )(?:{_FOLDER}[/\\]+)+", re.VERBOSE)
"""The folders of an absolute path, which may have spaces in their names.

An address, or an operation such as jit(f)/while/body, is no path. Nothing marks where a path
without quotes ends, so in doubt some words after it are dropped too.
"""


def is_a_path(value: object) -> bool:
    """Whether a value is an absolute path, or a list that holds one."""
    if isinstance(value, list | tuple):
        return any(map(is_a_path, value))
    is_one_line = isinstance(value, str | PurePath) and "\n" not in str(value)
    return is_one_line and bool(_FOLDERS.match(str(value))) and not str(value).startswith("/*")


def without_home(text: str) -> str:
    """The text with "~" for the home folder, however that is spelt in plain text or in JSON."""
    homes = {str(home) for home in (Path.home(), Path.home().resolve()) if home.name}
    spellings = homes | {json.dumps(home)[1:-1] for home in homes}
    for spelling in sorted(spellings, key=len, reverse=True):
        text = re.sub(rf"(?<![A-Za-z0-9]/){re.escape(spelling)}(?!\w)", "~", text)
    return text


def without_paths(text: str) -> str:
    """A flag, an error or a log, in which "/scratch/ada/model.py" has become ".../model.py"."""
    return _FOLDERS.sub(".../", without_home(text))
