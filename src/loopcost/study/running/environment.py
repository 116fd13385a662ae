"""The environment variables with which a worker starts."""

from collections.abc import Mapping

from loopcost.study.parameters import PLATFORMS


def of_worker(device: str, of_point: Mapping[str, str], base: Mapping[str, str]) -> dict[str, str]:
    platforms = {"JAX_PLATFORMS": PLATFORMS[device]} if device in PLATFORMS else {}
    variables = {**base, **platforms, **of_point}
    # A model's initial values are made on the CPU, whichever device is measured.
    if (chosen := variables.get("JAX_PLATFORMS")) and "cpu" not in chosen.split(","):
        variables["JAX_PLATFORMS"] = f"{chosen},cpu"
    flags = f"{base.get('XLA_FLAGS', '')} {of_point.get('XLA_FLAGS', '')}"
    return variables | {"XLA_FLAGS": flags.strip()}
