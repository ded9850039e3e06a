"""Makes one report, with one root cause, of the parts of a job."""

import re

from rankwatch.diagnosis.nodes.hangs import Holdup, find_holdup
from rankwatch.diagnosis.nodes.matching import Match
from rankwatch.diagnosis.nodes.missing import (
    ADD_HOSTS,
    blame_silence,
    describe_missing,
    find_suspects,
    node_states,
)
from rankwatch.diagnosis.nodes.node_report import (
    SHUTDOWN,
    NodeView,
    corrected,
    corrected_job,
    finding_in_brief,
    finding_in_full,
    name_ranks,
    seconds_of,
    title_on,
)
from rankwatch.diagnosis.nodes.root_cause import Blame, is_stopped_by_its_launcher
from rankwatch.diagnosis.nodes.slow import slow_across
from rankwatch.diagnosis.retry import with_retry_advice
from rankwatch.model.causes import cause_info
from rankwatch.model.folding import some_nodes
from rankwatch.model.legacy import name_this_node, with_node, without_other_nodes
from rankwatch.model.messages import join, msg, plural
from rankwatch.model.nodes import FindingSummary, MergedReport, NodeResult
from rankwatch.model.report import SCHEMA, Finding, Job, JobState, OtherMatch, Stall
from rankwatch.model.text import duration, sentence

_OTHER_MATCHES = 2
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+")


def merge(match: Match, results: list[NodeResult], elsewhere: str = ADD_HOSTS) -> MergedReport:
    """`elsewhere` says how to learn of ranks that none of the nodes knows."""
    return _Merge(match, results, elsewhere).report()


class _Merge:
    def __init__(self, match: Match, results: list[NodeResult], elsewhere: str) -> None:
        self._match, self._views, self._elsewhere = match, match.views, elsewhere
        self._states = node_states(results, match)
        self._findings = {
            brief.id: finding_in_brief(view.part, brief, view.ahead)
            for view in self._views
            for brief in view.part.briefs
        }
        self._explained: set[str] = set()
        self._main = match.anchor  # the part that the answer is about
        self._stall: Stall | None = None
        self._root: Finding | None = None
        self._explain_subject()

        if len(self._views) == 1 and not match.missing:
            self._keep_its_own_answer()
            return
        over = any(each.root for each in self._views)
        holdup = find_holdup(self._views, whole=not match.missing, over=over)
        if over:
            self._explain_failure(holdup)
        elif holdup:
            self._explain_stall(holdup)

    def report(self) -> MergedReport:
        root, anchor = self._root, self._match.anchor
        if root:
            self._findings[root.id] = root
        # A consequence comes after its cause, whatever the clocks say.
        earliest = (root and root.time) or ""

        def order(finding: Finding) -> tuple[bool, str, bool, int]:
            time = finding.time or ""
            time = max(time, earliest) if finding.caused_by else time
            return not time and finding is not root, time, finding is not root, finding.rank or 0

        merged = MergedReport(
            schema=SCHEMA,
            tier=self._main.part.tier,
            final=all(each.part.final for each in self._views),
            job=self._job(),
            subject=anchor.part.subject,
            root_cause=root,
            findings=sorted(self._findings.values(), key=order),
            other_matches=self._other_matches(),
            nodes=self._states,
            missing_ranks=self._match.missing,
        )
        merged = with_retry_advice(merged)
        if len(suspects := [each.name for each in self._states if each.suspect]) == 1:
            merged.avoid_node = True
            merged.avoid_node_reason = msg("{node} does not answer.", node=suspects[0])
        return merged

    def _in_full(self, view: NodeView, brief: FindingSummary) -> Finding:
        if brief.id not in self._explained:
            self._explained.add(brief.id)
            finding = finding_in_full(view.part, brief, view.ahead)
            finding.summary = with_node(finding.summary, finding.pid, view.node)
            finding.advice = name_this_node(finding.advice, view.node)
            finding.ruled_out = name_this_node(finding.ruled_out, view.node)
            self._findings[brief.id] = finding
        return self._findings[brief.id]

    def _explain_subject(self) -> None:
        anchor = self._match.anchor
        briefs = {each.id: each for each in anchor.part.briefs}
        brief = briefs.get(anchor.part.subject or "")
        while brief and brief.id not in self._explained:
            self._in_full(anchor, brief)
            brief = briefs.get(brief.caused_by or "")

    def _keep_its_own_answer(self) -> None:
        home = self._main
        self._root = self._in_full(home, home.root) if home.root else None
        if stall := home.stall_or_wait:
            lead = next((each.pid for each in home.ranks if each.rank in stall.ranks), None)
            self._stall = stall.replace(
                since=corrected(stall.since, home.ahead),
                summary=with_node(stall.summary, lead, home.node),
            )

    def _explain_stall(self, holdup: Holdup) -> None:
        self._main, stall = holdup.view, holdup.stall
        self._in_full(holdup.view, holdup.lead)
        if not stall.ranks and (silence := self._blame_silence(holdup, holdup.view)):
            told = ("reason", "confidence", "summary", "advice", "basis", "missing")
            stall = stall.replace(**{name: getattr(silence, name) for name in told})
            stall.cause, stall.ranks = "hang_transport", self._match.missing
        elif self._match.missing and not stall.ranks:
            what, advice = describe_missing(self._match, self._states, self._elsewhere)
            stall = stall.replace(missing=[what], advice=stall.advice or [advice])
        self._stall = stall

    def _explain_failure(self, holdup: Holdup | None) -> None:
        culprit = holdup if holdup and holdup.stall.ranks else None
        # A rank that is merely behind may be so because it was killed.
        seen = culprit.view.job.stall if culprit else None
        since = seconds_of(culprit.stall.since) if culprit and seen and seen.ranks else None
        suspects = find_suspects(self._match, self._states)
        blame = Blame(self._views, since, has_suspect=bool(suspects))
        if blame.first:
            root = self._own_cause(blame)
            if suspects and blame.kinds[blame.first] != "fault":
                _lower_confidence(root)
        elif culprit:
            root = self._hang(culprit)
        else:
            witness = blame.first_loss or (holdup and holdup.view) or next(iter(blame.kinds))
            self._main = witness
            lacked_a_peer = blame.first_loss or holdup
            root = (
                (lacked_a_peer and self._blame_silence(holdup, witness))
                or (holdup and holdup.stall.cause not in (None, "unknown") and self._hang(holdup))
                or self._first_sign(blame)
            )
        self._root = root
        for view in blame.kinds:
            assert view.root
            if view in blame.earlier_hangs:
                continue
            if view.root.id != root.id and (view is self._main or not blame.is_its_own(view)):
                self._follow(view, view.root, root)
        if self._match.missing and root.pid:
            what, advice = describe_missing(self._match, self._states, self._elsewhere)
            if blame.first or culprit:
                root.missing.append(what)
            else:
                root.missing, root.advice = [what], [advice]

    def _own_cause(self, blame: Blame) -> Finding:
        first = blame.first
        assert first and first.root
        self._main, root = first, self._in_full(first, first.root)
        root.missing = without_other_nodes(root.missing)
        if first.job.stall:
            self._stall = first.job.stall.replace(
                since=corrected(first.job.stall.since, first.ahead)
            )
        rivals = blame.rivals()
        if unlike := [each for each in rivals if not _are_alike(each.root, first.root)]:
            rival = unlike[0]
            assert rival.root
            margin = duration(first.uncertainty + rival.uncertainty)
            reason = msg("the clocks may differ by {duration}", duration=margin)
            if None in (rival.trouble, first.trouble):
                reason = msg("its time is not known")
            elif abs((rival.trouble or 0) - (first.trouble or 0)) > (
                first.uncertainty + rival.uncertainty
            ):
                reason = msg("without eBPF only exits are seen")
            other = self._in_full(rival, rival.root).summary
            doubt = msg(
                "Whether this came first ({reason}): {summary}", reason=reason, summary=other
            )
            more = msg("And {count} more; see --json.", count=f"{len(unlike) - 1:,}")
            root.missing.insert(0, join([doubt, more]) if unlike[1:] else doubt)
            _lower_confidence(root)
        elif rivals:
            nodes = some_nodes(each.node for each in rivals)
            doubt = msg(
                "Which node failed first: {nodes} had the same failure at about that time.",
                nodes=nodes,
            )
            root.missing.insert(0, doubt)
        lead = first.trouble - blame.lost_at if first.trouble and blame.lost_at else 0
        if lead > SHUTDOWN + first.uncertainty:
            root.missing.append(
                msg(
                    "Why another node could not reach a rank {duration} before this.",
                    duration=duration(lead),
                )
            )
            _lower_confidence(root)
        for view in blame.earlier_hangs[:1]:
            assert view.root
            hang = self._in_full(view, view.root).summary
            before = duration((first.trouble or 0) - (view.trouble or 0))
            doubt = msg(
                "Why the job had hung {duration} before this: {summary}",
                duration=before,
                summary=hang,
            )
            root.missing.insert(0, doubt)
            _lower_confidence(root)
        others = [each for each in self._views if each is not first]
        if seconds := max((each.went_on_without(first) for each in others), default=0):
            doubt = msg(
                "Whether this belongs to the same run: other nodes kept running for {duration}.",
                duration=duration(seconds),
            )
            root.missing.insert(0, doubt)
            _lower_confidence(root)
        return root

    def _hang(self, holdup: Holdup) -> Finding:
        self._main, stall = holdup.view, holdup.stall
        root = self._in_full(holdup.view, holdup.lead)
        was_known = holdup.lead is holdup.view.root and holdup.view.job.stall
        if was_known:
            stall.basis = [*root.basis, *(each for each in stall.basis if each not in root.basis)]
        elif root.exception:  # it woke up to find its peers gone
            root.exception, root.stack, root.phase = None, [], None
        self._stall = stall = stall.replace(cause=stall.cause or "unknown")
        told = ("cause", "reason", "confidence", "summary", "advice", "basis", "missing")
        root = root.replace(**{name: getattr(stall, name) for name in told})
        return root.replace(time=stall.since, caused_by=None, ruled_out=[], missing=[*root.missing])

    def _blame_silence(self, holdup: Holdup | None, witness: NodeView) -> Finding | None:
        is_cut_off_itself = holdup and not all(each.up for each in holdup.stall.links)
        suspects = [] if is_cut_off_itself else find_suspects(self._match, self._states)
        if not suspects:
            return None
        for each in suspects:
            each.suspect = True
        waiting = set(holdup.stall.waiting) if holdup else set()
        ranks = [(view, each) for view in self._views for each in view.ranks]
        lost = [each for each in ranks if cause_info(each[1].cause).lacked_a_peer]
        if waiters := [each for each in ranks if each[1].rank in waiting and not each[1].exit]:
            how = plural(
                len(waiters),
                "{ranks} still waits",
                "{ranks} still wait",
                ranks=sentence(name_ranks(waiters)),
            )
        else:
            who = sentence(name_ranks(lost)) if lost else witness.node
            how = msg("{ranks} could not reach another rank", ranks=who)
        silence = blame_silence(self._match, suspects, witness, how)
        sign = (witness.stall_or_wait and witness.stall_or_wait.since) or (
            witness.root and witness.root.time
        )
        silence.time = corrected(sign, witness.ahead) if sign else None
        return silence

    def _first_sign(self, blame: Blame) -> Finding:
        """Every node points at another."""
        first = blame.first_loss or min(blame.kinds, key=lambda each: each.trouble or 0)
        assert first.root
        self._main, root = first, self._in_full(first, first.root)
        if self._match.missing:
            return root
        gone = [
            (view, each)
            for view in self._views
            for each in view.ranks
            if each.cause == "completed" and each.exit and each.exit.time and view is not first
            if view.when(each.exit.time) <= (first.trouble or 0) + SHUTDOWN
        ]
        if gone and root.cause == "peer_lost":
            root.summary = msg(
                "{process} failed after {ranks} had finished and exited.",
                process=title_on(first.node, root.name, root.pid),
                ranks=name_ranks(gone),
            )
            root.advice = [
                msg("Check that all ranks run the same number of steps and collectives.")
            ]
            root.basis = [msg("It lost a connection, and no node has a failure of its own.")]
            root.missing, root.reason = [], "peer.finished"
        elif blame.first_loss and cause_info(root.cause).family == "network":
            root.basis = [*root.basis, msg("No node has a failure of its own.")]
        elif blame.first_loss:
            root.advice = [
                msg(
                    "Find the other rank's address in the error in this rank's output. Check the "
                    "network to that node, and whether that rank was late."
                )
            ]
            root.basis = [msg("All ranks were found, and no node has a failure of its own.")]
            root.missing = [msg("Why the connection to the other rank was lost.")]
        return root

    def _follow(self, view: NodeView, brief: FindingSummary, root: Finding) -> None:
        finding = self._findings[brief.id]
        finding.caused_by = root.id
        origin = root.name
        if root.pid:
            origin = msg("{ranks} on {nodes}", ranks=origin, nodes=self._main.node)
        if finding.cause == "peer_lost":
            finding.advice, finding.missing = [], []
        if finding.reason == "peer.other_node":
            node = view.node if brief.id in self._explained else None
            finding.summary = msg(
                "{process} failed after it lost its connection to {other}.",
                process=title_on(node, finding.name, finding.pid),
                other=origin,
            )
        for each in view.part.briefs:
            if each.id != root.id and is_stopped_by_its_launcher(view, each):
                stopped = self._findings[each.id]
                stopped.cause, stopped.reason, stopped.advice = "launcher_teardown", None, []
                stopped.caused_by = root.id

    def _job(self) -> Job:
        job, stall = corrected_job(self._main.job, self._main.ahead), self._stall
        states = {"unknown" if each.is_stale else each.job.state for each in self._views}
        state: JobState = "completed"
        if self._root:
            state = "failed"
        elif "running" in states:
            state = "running"
        elif states != {"completed"} or self._match.missing:
            state = "unknown"
        checkpoints = (each.job.unfinished_checkpoint for each in (self._main, *self._views))
        return job.replace(
            state=state,
            stall=stall if stall and stall.cause else None,
            waiting=stall if stall and not stall.cause else None,
            slow=slow_across(self._views),
            unfinished_checkpoint=next(filter(None, checkpoints), None),
            link_flaps=[
                flap.replace(last=corrected(flap.last, view.ahead))
                for view in self._views
                for flap in view.job.link_flaps
            ],
        )

    def _other_matches(self) -> list[OtherMatch]:
        anchor = self._match.anchor
        elsewhere = [
            OtherMatch(view.job.id, brief.pid or 0, view.job.started)
            for view in sorted(self._match.others, key=lambda each: -each.started)
            for brief in view.part.briefs
            if brief.id == view.part.subject
        ]
        return [*elsewhere, *anchor.part.other_matches][:_OTHER_MATCHES]


def _are_alike(one: FindingSummary | None, other: FindingSummary) -> bool:
    assert one
    return one.cause == other.cause != "exit_status" and _raised(one) == _raised(other)


def _raised(brief: FindingSummary) -> tuple[str, str] | None:
    """Without the numbers, which differ from rank to rank."""
    error = brief.exception
    return (error.type, _NUMBER.sub("", error.message.partition("\n")[0])) if error else None


def _lower_confidence(finding: Finding) -> None:
    if finding.confidence == "observed":
        finding.confidence = "inferred"
