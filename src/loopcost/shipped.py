"""The notebooks and data that come with the package, in a wheel or in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parents[1]
NOTEBOOKS = ROOT / "notebooks"
RESULTS = ROOT / "results"
CONSTANTS = RESULTS / "constants.json"
MODEL = RESULTS / "model.json"
LEFT_OUT = RESULTS / "left_out.csv"
PREDICTIONS = RESULTS / "predictions.csv"
PROTOTYPE = RESULTS / "prototype" / "small_loops.csv"
EXAMPLES = ROOT / "examples"
BENCHMARKS = ROOT / "benchmarks"
REPORTED = _PACKAGE / "study" / "reported"


def published_runs(group: str = "") -> list[Path]:
    return sorted(header.parent for header in (RESULTS / group).glob("*/run.json"))
