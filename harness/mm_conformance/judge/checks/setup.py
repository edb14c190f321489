"""The checks that the run was set up as the user meant it."""

from collections.abc import Iterator

from mm_conformance.cases.suite import is_only_for_stress, matches
from mm_conformance.judge.checks.check import Found
from mm_conformance.judge.checks.observed import TargetRun
from mm_conformance.judge.excuses import applies
from mm_conformance.protocol.device_names import same_device
from mm_conformance.protocol.engine import UNKNOWN, EngineInfo
from mm_conformance.results.checks import Problem
from mm_conformance.settings.config import Config
from mm_conformance.settings.target import Target


def mismatch(target: Target, info: EngineInfo, config: Config) -> str | None:
    """Return a message if a loaded engine's device, dtype, layers or LoRA adapter is not as asked.

    Only the first difference is described, and the result is None if there is none. The recorder
    calls this, so that it sends no case to the wrong engine.
    """
    found = (
        *_other_device(target, info),
        *_other_dtype(target, info),
        *_other_model(target, info, config),
    )
    return found[0] if found else None


def device(run: TargetRun) -> Iterator[Found]:
    assert run.subject.info is not None
    return _as_bad_input(_other_device(run.subject.target, run.subject.info), run)


def dtype(run: TargetRun) -> Iterator[Found]:
    assert run.subject.info is not None
    return _as_bad_input(_other_dtype(run.subject.target, run.subject.info), run)


def loaded(run: TargetRun) -> Iterator[Found]:
    """Find an engine that has not loaded the layers or the LoRA adapter that were asked for."""
    subject = run.subject
    assert subject.info is not None
    return _as_bad_input(_other_model(subject.target, subject.info, subject.config), run)


def described(run: TargetRun) -> Iterator[Found]:
    """Find a recording that lacks the entry which says how the target has loaded."""
    if not run.subject.info:
        yield Problem("error", f"the recording does not say what {run.label} ran on", run.label)


def known_failures(run: TargetRun) -> Iterator[Found]:
    """Yield a failure for each known failure that applies to this target, but matches no case.

    All cases of the suite count, whether or not they were selected. An entry for a case of
    `@serving` is not stale in a run that lacks those cases, so one config can serve `stress` too.
    """
    for known in run.subject.policy.known_failures:
        is_stale = not any(matches(case_id, known.case) for case_id in run.header.suite)
        is_for_stress = is_only_for_stress(known.case, run.subject.config)
        if is_stale and not is_for_stress and applies(known, run.subject):
            text = f"the known failure {known.case!r} matches no case. Remove or correct it."
            yield Problem("fail", text, run.label)


def lora_used(run: TargetRun) -> Iterator[Found]:
    """Find a run in which no passing case has a request with the LoRA adapter."""
    if not any(case.status == "pass" for case in run.with_adapter):
        text = (
            f"--lora: the adapter was not tested on {run.label}, since each case is skipped, is a "
            "known failure or asks for the base model. Select or add a request that has no "
            '`"lora": false`, and whose `model` is the adapter or is left out.'
        )
        yield Problem("error", text, run.label, bad_input=True)


def _as_bad_input(texts: Iterator[str], run: TargetRun) -> Iterator[Problem]:
    return (Problem("error", text, run.label, bad_input=True) for text in texts)


def _other_device(target: Target, info: EngineInfo) -> Iterator[str]:
    if target.device and info.device != UNKNOWN and not same_device(target.device, info.device):
        yield f"--device: {target.label} runs on {info.device}, not on {target.device}."


def _other_dtype(target: Target, info: EngineInfo) -> Iterator[str]:
    if info.dtype not in (target.dtype, UNKNOWN):
        yield (
            f"--dtype: {target.label} computes in {info.dtype}, not in {target.dtype}. If you "
            f"intend that, pass --dtype {info.dtype}."
        )


def _other_model(target: Target, info: EngineInfo, config: Config) -> Iterator[str]:
    if config.layers != info.layers:
        yield f"--layers: {target.label} cannot be cut to fewer layers. Leave that out."
    if config.lora and not info.lora:
        remedy = "Use the transformers or vllm engine."
        if target.is_loaded:
            remedy = "Load it into the model, or for vLLM pass `adapt(llm, lora=...)`."
        yield f"--lora: {target.label} has loaded no adapter. {remedy}"
