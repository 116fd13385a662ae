"""A variant's failure becomes its record, and reaches no other variant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from loopcost.measure.records import Kind, Record, describe_error, status_of
from loopcost.measure.variant import Variant


@dataclass(frozen=True)
class Attempts:
    announce: Callable[[str | None], None] = lambda label: None
    """It is told which variant is in hand, so that a crash or a hang can be blamed on that one."""
    fatal: Mapping[str, Record] = field(default_factory=dict)
    """The variants that crashed or hung in earlier tries of this point, which are not run again."""
    on_error: Callable[[Exception], None] = lambda error: None

    def of(
        self, name: Variant | str, work: Callable[[], Record], kind: Kind = "measured"
    ) -> Record:
        """The record that `work` returns, or one that says why it did not."""
        blank = Record.of(name)
        record = self.fatal.get(blank.variant)
        if record is None:
            self.announce(blank.variant)
            try:
                record = work()
            except Exception as error:
                record = self.failed(blank, error)
            self.announce(None)
        named = replace(record, variant=blank.variant, family=blank.family, options=blank.options)
        return replace(named, kind=kind)

    def failed(self, record: Record, error: Exception) -> Record:
        self.on_error(error)
        return replace(record, status=status_of(error), detail=describe_error(error))
