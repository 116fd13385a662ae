"""A reader's own loop, as it is written, to set beside another run of it."""

from collections.abc import Iterator

from loopcost.measure.arguments import Arguments
from loopcost.measure.contest import Contest
from loopcost.study import user_file
from loopcost.study.experiments import Timings
from loopcost.study.plan import Plan, Point, Priority
from loopcost.study.user_file import Reference


def points(plan: Plan) -> Iterator[Point]:
    if plan.loop:
        yield Point({"loop": Reference(plan.loop)}, Priority.MAIN)


def work(plan: Plan, loop: Reference) -> Timings:
    loss, args, step = user_file.load_loop(loop.text)()
    arguments = Arguments(args)
    return Timings({"as written": Contest(arguments).entry(arguments.flat(step(loss)))})
