"""What `rankwatch selftest` prints. Rows come one at a time, so the columns are fixed."""

from __future__ import annotations

from rankwatch.model.messages import listed, msg
from rankwatch.model.selftest import MISSED, NOT_MADE, PASSED, SKIPPED, CheckResult, Selftest
from rankwatch.model.text import printable
from rankwatch.render.language import translate
from rankwatch.render.layout import Words, clip, pad, wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwatch.render.colour import Paint, Tone

# Translators: the headings begin in columns 1, 16, 27 and 33.
HEADER = msg("CHECK          RESULT     TIME  ANSWER")
_OUTCOMES = Words(msg("passed"), msg("missed"), msg("skipped"), not_made=msg("not made"))
_TONES: dict[str, Tone] = {PASSED: "good", MISSED: "bad", NOT_MADE: "bad", SKIPPED: "warning"}


def render_check(check: CheckResult, paint: Paint) -> str:
    outcome = paint(pad(_OUTCOMES[check.outcome], 9), _TONES[check.outcome])
    answer = check.cause or (msg("no failure") if check.answered else "-")
    lines = [f"{pad(check.name, 15)}{outcome}{check.seconds:4.0f} s  {clip(answer, 48)}"]
    said = check.summary if check.outcome == MISSED else None
    for label, text in ((msg("Said"), said), (msg("Note"), check.note), (msg("Try"), check.advice)):
        lines += wrap(text, f"  {pad(label, 6)}") if text else []
    return "\n".join(lines)


def render_totals(selftest: Selftest, paint: Paint) -> str:
    outcomes = [check.outcome for check in selftest.checks]
    made = len(outcomes) - outcomes.count(SKIPPED)
    total = msg("{passed} of {total} checks passed", passed=outcomes.count(PASSED), total=made)
    if selftest.tier:
        total = msg("{result} in the {tier} tier", result=total, tier=selftest.tier)
    if selftest.gpus:
        total = msg("{result}, on {gpus}", result=total, gpus=listed(selftest.gpus))
    tone: Tone = "good" if selftest.passed else "bad"
    lines = [paint(line, tone) for line in wrap(msg("{text}.", text=total))]
    where = msg("Bundles and logs, for a bug report or `rankwatch why --bundle FILE`, are in")
    return "\n".join(["", *lines, translate(where), printable(selftest.folder)])
