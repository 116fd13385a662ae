"""The sizes of the two threads' workloads. The columns of the results are derived from them."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Tiling:
    """The tile kernel's sizes, by default the thread's."""

    columns: int = 64
    block_rows: int = 128
    step_rows: int = 64

    def steps(self, T: int) -> int:
        for name in ("columns", "block_rows"):
            if (size := getattr(self, name)).bit_count() != 1:
                raise ValueError(f"Triton needs {name} to be a power of two, not {size}")
        for rows in (self.block_rows, self.step_rows):
            if rows > T or T % rows:
                raise ValueError(f"T must be a positive multiple of {rows}, not {T}")
        return T // self.step_rows


@dataclass(frozen=True)
class Shape:
    """The transformer's sizes."""

    n: int
    width: int
    length: int
    batch: int
    dtype: str = "float32"
    layers: int = 1
    """The layers in a step. With 1 a step is one block, and with more it is a scan, as in the
    thread."""


TILE_SIZES = ["T", "batch", "dtype", *(size.name for size in fields(Tiling)), "backend"]
TRANSFORMER_SIZES = [size.name for size in fields(Shape)]
SIZES = list(dict.fromkeys([*TRANSFORMER_SIZES, "devices", *TILE_SIZES]))
