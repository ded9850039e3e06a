"""What a process was doing when its end began: its stacks, the phase that they show, the step."""

import re

from rankwatch.diagnosis.case import Case, IndexedJob
from rankwatch.model.last_moments import MAX_STEPS, STEPS_TO_SURVIVE, ThreadStack
from rankwatch.model.process import SECOND
from rankwatch.model.record import Record
from rankwatch.model.report import Frame, Phase, Step, Thread
from rankwatch.model.text import is_library

_MODELS = r"(transformers|diffusers|peft)/.*"
_TRAINERS = r"(lightning|deepspeed|accelerate)/.*"
_SERIALISERS = r"torch/serialization|checkpoint/state_dict_\w+|safetensors/\w+"
# By the end of the file's path, and the function. The outermost match is the phase.
_KNOWN = [
    (re.compile(rf"({file})\.py$"), re.compile(function), phase)
    for file, function, phase in (
        (_MODELS, "from_pretrained|_load_from_checkpoint", "loading"),
        (_MODELS, "save_pretrained|_save_checkpoint|save_model", "saving"),
        (r"transformers/trainer\w*", "evaluation_loop|prediction_loop", "evaluating"),
        (r"lightning/.*loops/(evaluation|prediction)_loop", "run", "evaluating"),
        (_TRAINERS, r"save_(checkpoint|state|16bit_model)", "saving"),
        (_TRAINERS, r"load_(from_)?checkpoint\w*|load_state", "loading"),
        (_SERIALISERS, "save(_file)?", "saving"),
        (_SERIALISERS, "load(_file)?", "loading"),
        (r"torch/utils/data/dataloader", "_next_data", "fetching data"),
        (r"torch/utils/data/_utils/fetch", "fetch", "fetching data"),
    )
]
# Failing those, the names that people give their own functions; here the innermost decides,
# and training is the last resort.
_NAMED = [
    (re.compile(r"_?(save|write)_(model|checkpoint|ckpt|state|weights)\w*|save"), "saving"),
    (re.compile(r"_?load_(model|checkpoint|ckpt|state|weights|shard|pretrained)\w*"), "loading"),
    (
        re.compile(r"_?(run_|do_|log_)?(eval|evaluat(e|ion)|validat(e|ion))(_loop|_model|_step)?"),
        "evaluating",
    ),
    (re.compile(r"train(ing)?(_step|_loop|_epoch|_one_epoch)?|backward"), "training"),
]
# These happen within the other phases too, and are named only outside them or in training.
_WITHIN_OTHERS = [
    (re.compile(rf"({file})\.py$"), re.compile(function), phase)
    for file, function, phase in (
        (r"transformers/generation/utils", "generate", "generating"),
        (r"torch/_dynamo/convert_frame", "_compile", "compiling"),
        (r"torch/_inductor/compile_fx", "compile_fx", "compiling"),
        (r"triton/(compiler/compiler|runtime/autotuner)", "compile|_bench", "compiling"),
        (
            r"^(?!.*/(site|dist)-packages/).*",
            r"_?(run_|do_|log_)?(generat(e|ion)|(generate|sample|render|visuali[sz]e)_(sample|image"
            r"|video|text|audio|example|preview|completion|prediction|response|output)s?\w*)",
            "generating",
        ),
    )
]
_LIBRARY_TRAINING = ("training_step", "backward")
_FRESH_SAMPLE = 60 * SECOND
_A_FEW_STEPS = 5 * SECOND
_FULL_DEPTH = 64
_AT_THE_SIGNAL = 2 * SECOND


class Activity(Record):
    stack: list[Frame] = []
    stack_age: float | None = None
    threads: list[Thread] = []
    phase: Phase | None = None
    step: Step | None = None


def activity_of(case: Case) -> Activity:
    activity = Activity(step=_step(case))
    if case.raised and not case.stood_at:
        activity.stack, activity.stack_age = case.raised.frames, 0.0
    elif case.exit_code != 0 or case.failed:
        stacks, age = _stacks_at_the_end(case)
        activity.threads = [
            Thread(each.thread, each.name, each.is_main, each.complete, each.frames)
            for each in stacks
        ]
        if stacks and (stacks[0].is_main or _is_the_culprit(case, stacks[0])):
            activity.stack = stacks[0].frames
        activity.stack_age = age if stacks else None
    activity.phase = phase_of(activity.stack)
    if activity.phase and activity.phase.name == "loading":
        activity.step = None  # a count from before that is another bar's
    return activity


def phase_of(stack: list[Frame]) -> Phase | None:
    if known := _outermost(stack, _KNOWN):
        return known
    named = [
        Phase(phase, index)
        for index, frame in enumerate(stack)
        for function, phase in _NAMED
        if function.fullmatch(frame.function)
        and (not is_library(frame.file) or frame.function in _LIBRARY_TRAINING)
    ]
    named += filter(None, [_outermost(stack, _WITHIN_OTHERS)])
    return min(named, key=lambda each: each.name == "training", default=None)


def _outermost(
    stack: list[Frame], known: list[tuple[re.Pattern[str], re.Pattern[str], str]]
) -> Phase | None:
    for index, frame in reversed(list(enumerate(stack))):
        for file, function, phase in known:
            if function.fullmatch(frame.function) and file.search(frame.file):
                return Phase(phase, index)
    return None


def _stacks_at_the_end(case: Case) -> tuple[list[ThreadStack], float]:
    """The faulting thread or else the main one first, and how many seconds old they are."""
    if case.stood_at:
        end = case.ended_at or case.time or (case.member.memory.time if case.member.memory else 0)
        ordered = sorted(case.stood_at, key=lambda each: not each.is_main)
        return ordered, max(round((end - ordered[0].time) / SECOND, 3), 0.001)
    stacks = sorted(
        _probed(case), key=lambda each: (not _is_the_culprit(case, each), not each.is_main)
    )
    first = stacks[0] if stacks else None
    is_whole = first and (first.complete or len(first.frames) >= _FULL_DEPTH)
    sampled = case.member.sampled_stacks
    if sampled and not (first and is_whole and (first.is_main or _is_the_culprit(case, first))):
        now = case.time or (case.member.memory.time if case.member.memory else 0)
        age = now - sampled[0].time
        if (age >= 0 or not case.time) and not _is_stale(case, sampled, age):
            ordered = sorted(sampled, key=lambda each: not each.is_main)
            return [each for each in ordered if each.frames], max(round(age / SECOND, 3), 0.001)
    return [each for each in stacks if each.frames], 0.0


def _is_stale(case: Case, sampled: list[ThreadStack], age: int) -> bool:
    """Whether the process is known, or likely, to have moved on to other work since."""
    frames = next((each.frames for each in sampled if each.is_main), [])
    if age > SECOND and any(each.file.startswith("<frozen importlib") for each in frames):
        return True
    phase = phase_of(frames)
    in_the_loop = phase and phase.name in ("training", "fetching data")
    went_on = case.job.steps_after(sampled[0].time) >= STEPS_TO_SURVIVE
    # Of a job that has made many steps, the first are no longer known.
    was_starting = not any(
        times and (times[0] <= sampled[0].time or len(times) >= MAX_STEPS)
        for times in case.job.step_times
    )
    moved_on = went_on and not in_the_loop and (was_starting or age > _A_FEW_STEPS)
    return bool(case.time) and (age > _FRESH_SAMPLE or moved_on)


def _probed(case: Case) -> list[ThreadStack]:
    sent, stacks = case.trigger, case.member.stacks if case.time else []
    if sent and sent.handled and sent.origin != "fault":
        at_request = [
            each
            for each in stacks
            if each.is_main
            and each.signal == sent.number
            and 0 <= each.time - sent.time <= _AT_THE_SIGNAL
        ]
        if at_request:
            return at_request[:1]
    # Those of a signal that it survived are history.
    survived = {each.number for each in case.member.signals if each.handled} - {case.exit_signal}
    since = case.fatal.time if case.fatal else 0
    final = [each for each in stacks if each.time >= since and each.signal not in survived]
    final.sort(key=lambda each: (each.complete, bool(each.signal), len(each.frames)))
    return list({each.thread: each for each in final}.values())


def _is_the_culprit(case: Case, stack: ThreadStack) -> bool:
    sent = case.trigger
    if not sent:  # the thread that the hook saw crash, or that called _exit
        if stack.signal:
            return stack.signal == case.exit_signal
        return bool(case.exit_code) and not stack.is_main
    return sent.thread == stack.thread and (sent.origin == "fault" or case.sent_by_itself(sent))


def _step(case: Case) -> Step | None:
    """Most jobs print their progress on one rank only."""
    progress = case.member.progress if case.member.role == "rank" else None
    if not progress and case.member.seat:
        progress = IndexedJob.of(case.job).latest_progress.get(case.member.seat.attempt)
    return Step(progress.step, progress.total) if progress else None
