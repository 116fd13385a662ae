"""Advice for a card that is not there: candidates are compiled and modelled, and never run."""

import time
from collections.abc import Callable
from dataclasses import replace

from loopcost.codegen.cards import card_named
from loopcost.codegen.explain import explain_for_a_card as explain
from loopcost.measure.records import Record, describe_error, status_of
from loopcost.measure.statistics import Ratio
from loopcost.measure.units import format_bytes
from loopcost.tuning import candidates
from loopcost.tuning.advice import OVER_LIMIT, Advice, Candidate
from loopcost.tuning.candidates import DEFAULT, HOISTED, PLAIN, STOCK, TIE, WHILE
from loopcost.tuning.setting import Setting
from loopcost.tuning.step import Step


def advise(
    step: Step,
    card: str,
    limit: int | None,
    start: float,
    budget: float,
    report: Callable[[str], None],
) -> Advice:
    target, call = card_named(card), max(step.calls)
    tried: dict[Setting, Candidate] = {}
    pending = [PLAIN, STOCK, DEFAULT, HOISTED, replace(STOCK, policy="dots_saveable")]
    pending += [replace(setting, unroll=4) for setting in (PLAIN, DEFAULT, HOISTED)]
    if call.stops_early:
        pending = [WHILE, *(replace(WHILE, unroll=k) for k in (4, 8))]
    first = pending[0]
    room, note = target.memory_gib << 30, ""
    while pending:
        setting = pending.pop(0)
        try:
            found = explain(step.built_on(setting), *step.arguments.args, card=card)
        except Exception as error:
            if setting == first:
                raise
            record = Record("", status=status_of(error), detail=describe_error(error))
            tried[setting] = Candidate.of(setting, call, record)
        else:
            held = found.total_bytes - found.temp_bytes
            left, note = (target.memory_gib << 30) - held, note or found.caveat
            if left < 0:
                note = (
                    f"Nothing fits: compiled for the {target.name}, the arguments and outputs "
                    f"alone take {format_bytes(held)} of its {target.memory_gib} GiB."
                )
                pending.clear()
            room = left if limit is None else min(left, limit)
            fits = found.temp_bytes <= room
            record = Record("", "compiled", "ok" if fits else OVER_LIMIT, found.limit or "")
            record = replace(
                record,
                trace_s=found.trace_s,
                compile_s=found.compile_s,
                temp_bytes=found.temp_bytes,
            )
            seconds = found.seconds if fits else None
            tried[setting] = replace(Candidate.of(setting, call, record), seconds=seconds)
            if not fits and room > 0 and setting == first:
                pending.insert(2, candidates.limited(call, int(0.9 * room)))
            elif not fits and setting.memory:
                pending[:0] = filter(
                    None, [candidates.smaller(setting, step.calls, found.temp_bytes - room)]
                )
        report(f"{tried[setting].summary()} (compiled and predicted for the {target.name})")
        if time.monotonic() - start > budget:
            break

    fitting = [c for c in tried.values() if c.status == "ok"]
    timed = {c.setting: c.seconds for c in fitting if c.seconds}
    for setting, seconds in timed.items():
        speedup = next(iter(timed.values())) / seconds
        tried[setting] = replace(tried[setting], speedup=Ratio(speedup, speedup, speedup))
    ties = [s for s in timed if timed[s] <= TIE * min(timed.values())] or [
        c.setting for c in fitting
    ]
    best = tried[min(ties, key=candidates.complexity)] if ties else None
    elapsed_s = time.monotonic() - start
    needs_s = elapsed_s * (1 + len(pending) / len(tried)) if pending else None
    advice = Advice(
        best, list(tried.values()), max(room, 0), call.length, elapsed_s, pending, needs_s
    )
    return replace(advice, card=target.name, note=note if best or room < 0 else "")
