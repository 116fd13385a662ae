"""XLA flags that bear on loops. Each is read at start-up, so each gets a process of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from loopcost.codegen import thunks
from loopcost.measure.bench import Entry
from loopcost.measure.records import Record
from loopcost.study.experiments import Job, Jobs, Staged, Timings, Work
from loopcost.study.experiments._scans import scans, workload
from loopcost.study.experiments.small_loops import LENGTHS, usual_length
from loopcost.study.plan import Plan, Point
from loopcost.workloads.catalogue import (
    EQUINOX,
    LAX_SCAN,
    LOOPCOST_SCAN,
)

SMALL_LOOP = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold"
CPU_FLAGS = [
    f"{SMALL_LOOP}=0",
    f"{SMALL_LOOP}=1000000000",
    "--xla_cpu_copy_insertion_use_region_analysis=true",
]
GPU_FLAGS = [
    "--xla_gpu_enable_command_buffer=",
    "--xla_gpu_enable_command_buffer=+WHILE",
    "--xla_gpu_enable_command_buffer=+WHILE --xla_gpu_command_buffer_unroll_loops=true",
    "--xla_gpu_enable_while_loop_double_buffering=true",
]


def points(plan: Plan) -> Iterator[Point]:
    loops = list(LENGTHS) if plan.full else ["scalar_map"]
    if plan.full and not plan.gpu:
        loops.append("RNN of 32")
    for flag in ["", *(GPU_FLAGS if plan.gpu else CPU_FLAGS)][: plan.pick(0, 3, 5)]:
        yield Point({"flag": flag, "loops": loops}, env={"XLA_FLAGS": flag}, side_by_side=True)
    if plan.full:
        yield Point(
            {"flag": "", "loops": loops}, repeat=1, env={"XLA_FLAGS": ""}, side_by_side=True
        )


def work(plan: Plan, flag: str, loops: list[str]) -> Work:
    entries: dict[str, Entry] = {}
    for loop in loops:
        if loop in LENGTHS:
            entries[loop] = scans(workload(loop, usual_length(loop)), [LAX_SCAN])[LAX_SCAN]
        else:
            pair = scans(workload(loop, 10_000), [EQUINOX, LOOPCOST_SCAN])
            entries |= {f"{loop}, {variant}": entry for variant, entry in pair.items()}
    if not plan.gpu:
        return Timings(entries, control=False)

    # XLA may leave a loop out of its graphs in spite of +WHILE. Its time then says nothing of them.
    def captured(entry: Entry) -> Record:
        return Record("", facts={"captured": not thunks.loops_outside_graphs(entry.lower().module)})

    def timings(found: Mapping[str, Record]) -> Timings:
        def told(label: str, entry: Entry) -> Entry:
            return replace(entry, facts={"captured": found[label].facts.get("captured")})

        return Timings({label: told(label, e) for label, e in entries.items()}, control=False)

    return Staged(Jobs({label: Job(partial(captured, e)) for label, e in entries.items()}), timings)
