"""A Python target that is imported, run and timed in a child process, which does no scoring."""

from functools import partial

from evalq_core import usercode
from evalq_core.cases.case import Answer, Case
from evalq_core.processes.steps import ChildStep, Description, describe, require_version
from evalq_core.providers.call_context import Call, CallContext
from evalq_core.spec.target import PythonTarget
from evalq_core.targets.base import Target
from evalq_core.targets.function import FunctionAnswerer, too_slow


def python_target(spec: PythonTarget, code_root: str | None) -> Target:
    if usercode.is_callers(spec.python, code_root):
        return FunctionAnswerer(spec, code_root)
    return IsolatedAnswerer(spec, code_root)


class IsolatedAnswerer(Target):
    """Stands in for a `FunctionAnswerer`."""

    def __init__(self, spec: PythonTarget, code_root: str | None) -> None:
        self.spec = spec
        self.version = describe(spec.python, partial(_describe, spec, code_root)).version
        maker = partial(_make, spec, code_root, self.version)
        self._step = ChildStep(spec.label, "target", maker, spec.timeout, too_slow(spec))

    def answer(self, case: Case, call_context: CallContext) -> Answer:
        with call_context.permit(Call(self.spec.python, None)) as permit:
            answer: Answer = self._step.call("answer", (case,), call_context)
            permit.accepted({})
            return answer


def _describe(spec: PythonTarget, code_root: str | None) -> Description:
    target = FunctionAnswerer(spec, code_root)
    return Description(str(target.version), spec.timeout, usercode.files_of(spec.python, code_root))


def _make(spec: PythonTarget, code_root: str | None, version: str) -> FunctionAnswerer:
    target = FunctionAnswerer(spec, code_root)
    require_version(spec.label, target.version, version)
    return target
