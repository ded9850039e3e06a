"""Verdicts on Python exceptions."""

from rankwatch.diagnosis.activity import activity_of
from rankwatch.diagnosis.case import Case, Verdict
from rankwatch.diagnosis.cuda_oom import figures_in, others_on_the_gpu
from rankwatch.diagnosis.known_errors import KnownError
from rankwatch.diagnosis.raised import is_uncaught, known_error_of, parting_error
from rankwatch.diagnosis.rules.gpu import rivals_for_memory
from rankwatch.diagnosis.rules.limits import NOT_KILLED
from rankwatch.model.causes import cause_info
from rankwatch.model.last_moments import Traceback
from rankwatch.model.messages import join, msg
from rankwatch.model.text import headline, is_library, printable, short_place

_CUDA_ADVICE = {
    "loading": msg(
        "Load the weights in a smaller dtype, or shard them: the weights alone do not fit."
    ),
    "evaluating": msg(
        "Lower the evaluation batch size, evaluate under torch.no_grad(), and move each output to "
        "the CPU at once (Trainer: eval_accumulation_steps)."
    ),
    "saving": msg("Save shards instead of gathering the model on one GPU."),
    None: msg(
        "Lower the batch size and accumulate gradients, or use gradient checkpointing. If much "
        "memory was reserved but unused, set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    ),
}


def explain_exception(case: Case) -> Verdict | None:
    raised, known = case.raised, known_error_of(case)
    if known and known.cause != "python_exception":
        verdict = _of_known_error(case, known)
        return _cuda_oom(case, known, verdict) if known.cause == "cuda_oom" else verdict
    if not raised:
        return None
    summary = msg("{process} {predicate}", process=case.title, predicate=describe_raise(raised))
    ended = case.how_it_ended
    if (case.exit_code or 1) != 1:  # which goes without saying
        summary = msg("{summary} (and {ended})", summary=summary, ended=ended)
    verdict = Verdict(
        "python_exception",
        "inferred",
        summary,
        advice=[(known and known.advice) or _where_to_look(raised)],
        ruled_out=[NOT_KILLED],
        reason=known.reason if known else None,
    )
    if later := case.raised_later:
        verdict.basis = [
            msg("The later {error} is a result of this exception.", error=headline(later.type, ""))
        ]
    elif is_uncaught(raised):
        verdict.confidence = "observed"
        verdict.basis = [
            msg("The exception was not caught: Python printed it after the script had stopped.")
        ]
    elif raised.ends_the_process or raised.script in ("unknown", "over"):
        verdict.basis = [msg("The process printed no later traceback, and {ended}.", ended=ended)]
    else:
        verdict.basis = [
            msg("The process printed the exception, did no more work, and {ended}.", ended=ended)
        ]
    if _waited_for_a_thread(case) and (case.member.alive or case.exit_signal):
        verdict.basis.append(
            msg("The process cannot exit, because it waits for a non-daemon thread.")
        )
    elif case.member.alive:
        verdict.basis.append(msg("The process has not exited yet."))
    return verdict


def describe_raise(raised: Traceback) -> str:
    """Return what follows a process's name."""
    what = headline(raised.type, raised.message)
    if raised.thread:
        return msg("had a thread that raised {error}", error=what)
    return msg("raised {error}", error=what)


def _waited_for_a_thread(case: Case) -> bool:
    silence = case.job.silences.get(case.attempt or 0)
    view = silence.views.get(case.key) if silence else None
    stacks = (view and view.stacks) or case.member.sampled_stacks
    return any(frame.function == "_shutdown" for each in stacks for frame in each.frames[:2])


def _of_known_error(case: Case, known: KnownError) -> Verdict:
    """For one that has a cause of its own, in Python or in C++."""
    raised = case.raised
    what = describe_raise(raised) if raised else msg("aborted.")
    words = raised.message if raised else (parting_error(case) or ("", case.last_words))[1]
    if raised and known.in_chain:
        words = "\n".join([*raised.earlier, words])
    end = case.how_it_ended if case.exit_code and not raised else msg("stopped")
    is_consequence = cause_info(known.cause).family == "consequence"
    summary = msg(
        "{process} {predicate}", process=case.title, predicate=known.describe(words, end) or what
    )
    address = case.member.seat.values.rendezvous if case.member.seat else None
    if known.cause == "rendezvous_failed" and address and address.rpartition(":")[2] not in summary:
        where = msg("The rendezvous address was {address}.", address=printable(address))
        # Translators: between two sentences, where the first has no full stop.
        summary = join([summary, where], " " if summary.endswith(".") else msg(". "))
    return Verdict(
        known.cause,
        "inferred",
        summary,
        advice=[known.advice] if known.advice else [],
        basis=[
            msg("The error is in the process's last output.")
            if parting_error(case)
            else msg("The exception's message shows this cause.")
        ],
        ruled_out=[NOT_KILLED],
        missing=[msg("How the other process ended.")] * is_consequence,
        reason=known.reason,
    )


def _where_to_look(raised: Traceback) -> str:
    own = next((each for each in raised.frames if not is_library(each.file)), None)
    if not own:
        return msg("Fix the exception. The job's output has the whole traceback.")
    return msg(
        "Fix the exception, starting at {place}. The job's output has the whole traceback.",
        place=printable(short_place(own.file, own.line)),
    )


def _cuda_oom(case: Case, known: KnownError, verdict: Verdict) -> Verdict:
    """Adds the figures in PyTorch's message, the phase, and who else used the GPU."""
    text = case.raised.text if case.raised else case.last_words
    gpu, figures = figures_in(text)
    # PyTorch counts only the GPUs that are visible to it.
    sampled = case.member.gpu_sample.gpus if case.member.gpu_sample else []
    where = f"GPU {sampled[0].index}" if len(sampled) == 1 else gpu
    phase = activity_of(case).phase
    verdict = verdict.replace(
        summary=msg(
            "{process} ran out of memory on {gpu}: {figures}.",
            process=case.title,
            gpu=where,
            figures=figures,
        )
        if figures
        else msg("{process} ran out of memory on {gpu}.", process=case.title, gpu=where),
        advice=[_CUDA_ADVICE.get(phase.name if phase else None, _CUDA_ADVICE[None])],
        basis=[msg("The process raised {error}.", error=printable(case.raised.type))]
        if case.raised and not case.raised.earlier
        else verdict.basis,
        ruled_out=[msg("Host memory: the allocation that failed was on the GPU.")],
    )
    if known.reason != "cuda.out_of_memory" and known.advice:
        verdict.advice = [known.advice]
    if rivals := rivals_for_memory(case) or (not sampled and others_on_the_gpu(text)):
        verdict.summary = join([verdict.summary, rivals[0]])
        verdict.advice.insert(0, rivals[1])
    return verdict
