"""What a reader may choose, as flags of the command or as a notebook's parameters."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

from loopcost.study import user_file

PROFILES = ("smoke", "quick", "full")
DEVICES = {"auto": "auto", "cpu": "cpu", "gpu": "gpu", "cuda": "gpu"}
DTYPES = {"float16": "float16", "bfloat16": "bfloat16", "float32": "float32"}
DTYPES |= {"fp16": "float16", "f16": "float16", "half": "float16", "bf16": "bfloat16"}
DTYPES |= {"fp32": "float32", "f32": "float32"}
PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu"}
"""The value of JAX_PLATFORMS for each device. Callbacks need the CPU's back end too."""
FILES = ("kernel", "variant", "loop")
LISTS, LONGEST_LIST = ("sizes", "unrolls"), 64
_IN_THREES = {mark: re.compile(rf"\b\d{{1,3}}(?:{mark}\d{{3}})+\b") for mark in ", "}
_NARROW_SPACE = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}\b)")
"""The spaces with which a spreadsheet sets thousands apart. No one types them between two sizes."""


def one_of(name: str, value: object, valid: Iterable[str]) -> str:
    word, valid = str(value).strip().lower(), list(valid)
    if word not in valid:
        raise ValueError(f"{name} must be one of {', '.join(valid)}, not {value!r}")
    return word


def _could_be_one_number(name: str, word: str, is_in_a_list: bool) -> bool:
    """Whether a word such as "262,144" or "1 024" could be one number with its thousands set apart.

    "128,256" is two sizes, for no one asks for 128256.
    """
    parts = re.split("[, ]", word)
    if any(part.startswith("0") for part in parts) or int("".join(parts)).bit_count() == 1:
        return True
    are_powers_of_two = all(int(part).bit_count() == 1 for part in parts)
    are_alike = len(parts[0]) == len(parts[1])
    if is_in_a_list or " " in word:  # As in "64 128" and "[100,400]".
        return not (are_powers_of_two or are_alike)
    # 8,512 and 16,128 are as likely to be one size as two.
    return not (are_powers_of_two and (are_alike or name == "unrolls"))


def _words(name: str, text: str) -> list[str]:
    """The numbers in text such as "[256, 1024]" or "256 1024", as `papermill -p` gives it."""
    inside = _NARROW_SPACE.sub("", text).strip().strip("[]()").strip()
    is_in_a_list = text.strip().startswith(("[", "(")) and " " not in inside
    for word in (*_IN_THREES[","].findall(inside), *_IN_THREES[" "].findall(inside)):
        if _could_be_one_number(name, word, is_in_a_list):
            raise ValueError(
                f"{name}={text!r} is ambiguous: write {re.sub('[, ]', '', word)} for one number, "
                "or put a comma and a space between several"
            )
    return re.findall(r"[^\s,;]+", inside)


def whole_numbers(name: str, value: object, largest: int) -> tuple[int, ...]:
    """The whole numbers in a list, in one number, or in text."""
    items = _words(name, value) if isinstance(value, str) else value
    words = [str(item) for item in (items if isinstance(items, list | tuple) else [items])]
    numbers = tuple(int(word) for word in words if re.fullmatch(r"\d[\d_]{0,30}", word))
    if not numbers or len(numbers) < len(words) or min(numbers) < 1:
        raise ValueError(f"{name} must be whole numbers of at least 1, not {value!r}")
    if max(numbers) > largest:
        raise ValueError(f"{name} may be at most {largest:,}, not {max(numbers):,}")
    if len(numbers) > (most := LONGEST_LIST if name in LISTS else 1):
        raise ValueError(f"{name} takes at most {most} of them, not {len(numbers)} numbers")
    return tuple(dict.fromkeys(numbers))


def _help(text: str, default: object = None, largest: int | None = None) -> Any:
    """A field, with what the command says of its flag. One with `largest` takes whole numbers."""
    return field(default=default, metadata={"help": text, "largest": largest})


@dataclass(frozen=True)
class Parameters:
    """What a reader may ask for. None leaves a choice to the profile and the device."""

    profile: str = _help("smoke (3 minutes), quick (about 10) or full.", "quick")
    device: str = _help("auto, cpu or gpu. With gpu, having none is an error.", "auto")
    sizes: tuple[int, ...] | None = _help(
        'T for a kernel, and n for a scan, like "256 1024".', largest=1 << 24
    )
    unrolls: tuple[int, ...] | None = _help('Unroll factors, like "2 4".', largest=1 << 16)
    dtype: str | None = _help("float16, bfloat16 or float32.")
    devices: int = _help("How many devices share the transformer's batch.", 1, largest=1 << 12)
    layers: int | None = _help("The layers in each of the transformer's steps.", largest=64)
    width: int | None = _help("The transformer's width.", largest=1 << 14)
    length: int | None = _help("The transformer's sequence length.", largest=1 << 16)
    batch: int | None = _help("The batch, of the transformer and of the kernel.", largest=1 << 16)
    columns: int | None = _help("The columns of the tile kernel's input.", largest=1 << 12)
    block_rows: int | None = _help("The rows of a tile.", largest=1 << 12)
    step_rows: int | None = _help("The kernel takes a step for this many rows.", largest=1 << 20)
    kernel: str | None = _help("FILE.py:NAME of a function that builds your Pallas kernel.")
    variant: str | None = _help(
        "FILE.py:NAME of your own scan, to add to the transformer's curves."
    )
    loop: str | None = _help("FILE.py:NAME of a function that returns your loss and its arguments.")

    def __post_init__(self) -> None:
        clean: dict[str, object] = {
            "profile": one_of("profile", self.profile, PROFILES),
            "device": DEVICES[one_of("device", self.device, DEVICES)],
        }
        if self.dtype is not None:
            clean["dtype"] = DTYPES[one_of("dtype", self.dtype, DTYPES)]
        for name, reference in self.files.items():
            clean[name] = "{}:{}".format(*user_file.locate(reference))
        for name, largest in ((f.name, f.metadata.get("largest")) for f in fields(self)):
            if largest and (value := getattr(self, name)) is not None:
                numbers = whole_numbers(name, value, largest)
                clean[name] = numbers if name in LISTS else numbers[0]
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @classmethod
    def given(cls, **values: Any) -> "Parameters":
        return cls(**{name: value for name, value in values.items() if value is not None})

    @property
    def overrides(self) -> dict[str, object]:
        """The parameters that were given, as a run stores them, with no path of the machine."""
        chosen = {f.name: getattr(self, f.name) for f in fields(Parameters)[2:]}
        return chosen | {name: str(user_file.Reference(text)) for name, text in self.files.items()}

    @property
    def files(self) -> dict[str, str]:
        """The reader's own functions, by the parameter that names each."""
        return {name: text for name in FILES if (text := getattr(self, name)) is not None}
