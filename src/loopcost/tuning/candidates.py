"""Which settings are worth trying for a loop, as ladders that go from simple to elaborate."""

from collections.abc import Sequence
from dataclasses import replace

from loopcost.loops.reverse.revolve import default_slots, fewest_slots
from loopcost.tuning.setting import Setting
from loopcost.tuning.step import Call

TIE = 1.03
PLAIN, STOCK, DEFAULT = Setting("lax.scan"), Setting("lax.scan", "step"), Setting()
STEP, BINOMIAL = Setting(checkpoint="step"), Setting(checkpoint="binomial")
HOISTED, WHILE = Setting(hoist=True), Setting("loopcost.while_loop")


def basics(call: Call) -> list[Setting]:
    """The first is what to keep if nothing is better."""
    return [WHILE] if call.stops_early else [PLAIN, DEFAULT, STOCK, BINOMIAL, STEP]


def complexity(setting: Setting) -> tuple[object, ...]:
    """Among ties the least wins, so JAX alone goes before anything of ours."""
    lacks_forward_mode = setting.checkpoint == "binomial"
    family = not setting.stock, setting.checkpoint is not None, lacks_forward_mode
    return *family, len(setting.options), setting.unroll * setting.block


def ladders(call: Call) -> list[list[Setting]]:
    """Each starts at one of the basic settings, and turns one option further at each rung."""
    if call.stops_early:
        factors = [k for k in (2, 4, 8, 16) if not call.length or k <= call.length]
        return [[WHILE, *(replace(WHILE, unroll=k) for k in factors)]]
    factors = [k for k in (2, 4, 8, 16, 32) if k < call.length]
    whole = [call.length] if 1 < call.length <= 16 else []
    found = [[PLAIN, HOISTED, replace(HOISTED, unroll=4)]]
    for basic in basics(call):
        unrolls = factors[:3] if basic in (DEFAULT, BINOMIAL) else factors + whole
        found.append([basic, *(replace(basic, unroll=k) for k in unrolls)])
        if not basic.stock:
            found.append([basic, *(replace(basic, block=k) for k in factors[:4])])
        if basic not in (PLAIN, STEP):
            found.append([basic, replace(basic, policy="dots_saveable")])
    return [*found, [DEFAULT, HOISTED], [STOCK, replace(STOCK, prevent_cse=False)]]


def limited(call: Call, memory: int) -> Setting:
    return replace(WHILE if call.stops_early else DEFAULT, memory=memory)


def smaller(setting: Setting, calls: Sequence[Call], excess_bytes: int) -> Setting | None:
    """A setting that has `memory` or is binomial, made to give up `excess_bytes` more."""
    if setting.memory is not None:
        memory = setting.memory - max(excess_bytes, setting.memory // 20)
        return replace(setting, memory=memory) if memory > 0 else None

    def held(slots: int | None) -> int:
        """A setting applies to every scan of the step, and each has a carry of its own size."""
        return sum(
            c.carry_bytes * min(slots or default_slots(c.length), c.length - 1) for c in calls
        )

    longest = max(call.length for call in calls)
    most, least = setting.slots or default_slots(longest), fewest_slots(longest)
    fitting = (
        k for k in range(most - 1, least, -1) if held(k) <= held(setting.slots) - excess_bytes
    )
    return replace(BINOMIAL, slots=next(fitting, least)) if most > least else None
