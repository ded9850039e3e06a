"""The reply to FinishCommand."""

from rankwatch.model.report import Report


class Finished(Report):
    """A report, as which an earlier `run` reads it, with what `run` should know of the store."""

    warnings: list[str] = []
    is_saved: bool = True

    def report(self) -> Report:
        return Report(**{name: getattr(self, name) for name in Report._types})
