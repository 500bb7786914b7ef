"""Checks one kernel, and that of its gradient, on each sample and on variants of the sample."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from miniflow.backends.backend import Backend
from miniflow.backends.interpreter.memory import AccessError
from miniflow.core.errors import DeviceError, KernelError, MiniflowError
from miniflow.core.op import Op
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import grad_var_name
from miniflow.jit.derive import NotDerivedError
from miniflow.testing import stretching
from miniflow.testing.compare import FEW_SLOPES, MAX_SLOPES, Gradient, check_slopes, check_value, slack_of
from miniflow.testing.guarded import Fault, GuardedPlan, Raised, first, unchanged
from miniflow.testing.references import Reference, call_reference
from miniflow.testing.report import Kernel, Report
from miniflow.testing.sampling import Case, Sample
from miniflow.testing.trial import Trial, labelled


@dataclass(frozen=True)
class Variant:
    """A way to change a sample. Which inputs must change together is unknown, so it makes several guesses."""

    description: str
    guesses: Callable[[Case], Iterable[Case]]
    stays_finite: bool = False  # its outputs must be finite if those of the sample are
    stretched: bool = False  # it has values that the author never saw, which may be ill-conditioned
    own_plans: bool = False  # it has other fixed sizes, so the sample's plans cannot run it


VARIANTS = (
    Variant("with empty sequences", Case.with_empty_sequences, stays_finite=True),
    Variant("as an empty batch", Case.as_empty_batch),
    Variant("with narrow rows", stretching.with_narrow_rows, stretched=True, own_plans=True),
    Variant("with wide rows", stretching.with_wide_rows, stretched=True, own_plans=True),
    Variant("with long sequences", stretching.with_long_sequences, stretched=True),
)
HINT = " (if the op is not meant for those, have it refuse them, or pass stretch=False)"


class KernelCheck:
    def __init__(
        self, op: Op, reference: Reference | None, kernels: list[Kernel], backend: Backend, report: Report
    ) -> None:
        self.op, self.reference, self.kernels = op, reference, kernels
        self.backend, self.report = backend, report
        _, _, self.dtype, self.library, self.interpreted = kernels[0]
        self.not_derived = ""  # why no gradient can be derived, if so

    def check(self, samples: list[Sample], stretch: bool) -> None:
        ran: set[tuple[str, str]] = set()
        for number, sample in enumerate(samples):
            if self.dtype not in sample.dtypes:
                continue
            case = Case.of(self.op, sample).cast(self.op, self.dtype)
            with self.blaming(self.op.type, f"sample {number}", case):
                trial = Trial(self.op, case, self.backend, self.library)
            finite = self.check_case(trial, case, f"sample {number}")
            for variant in VARIANTS:
                found = self.choose(trial, variant) if stretch or not variant.stretched else "stretch=False"
                self.report.note_variant(variant.description, found if isinstance(found, str) else None)
                if not isinstance(found, str):
                    self.check_case(*found, f"sample {number} {variant.description}", variant, finite)
            ran |= trial.kernels
        for kernel in self.kernels:
            is_gradient = kernel.type != self.op.type
            if is_gradient and self.not_derived:
                warnings.warn(f"the gradient is not checked: {self.not_derived}", stacklevel=3)
                self.report.skipped[kernel] = self.not_derived
            elif (kernel.type, self.dtype) in ran:
                self.report.ran.append(kernel)
            elif is_gradient and self.op.derived:
                self.report.skipped[kernel] = "no sample has a float input and a float output"
            else:
                why = "no grad maker appends it" if ran and is_gradient else "pass samples=[...]"
                raise AssertionError(f"no sample runs the kernel {kernel[:3]}; {why}")

    def choose(self, trial: Trial, variant: Variant) -> tuple[Trial, Case] | str:
        """The guess to check, or the reason why there is none.

        It is the first that runs, or else one on which the kernel fails, but never one that the op refuses.
        """
        failed, refusal = None, None
        for guess in variant.guesses(trial.case):
            own = None
            try:
                own = Trial(self.op, guess, self.backend, self.library) if variant.own_plans else trial
                own.forward.once(labelled(guess.inputs))
                return own, guess
            except MiniflowError as error:
                refusal = refusal or f"the op refuses it ({error})"
                kernel_failed = isinstance(error, Fault | AccessError) or "is out of bounds" in str(error)
                if not (own and kernel_failed):
                    continue
                if not variant.stretched:
                    failed = failed or (own, guess)
                elif not isinstance(error, Raised):  # a plain kernel may refuse a size by raising
                    return own, guess
        return failed or refusal or "no sample has an axis for it"

    @contextmanager
    def blaming(self, type: str, title: str, case: Case, variant: Variant | None = None) -> Iterator[None]:
        """Turn an error into an AssertionError that names the kernel and shows the case."""
        try:
            yield
        except DeviceError:
            raise
        except MiniflowError as fault:
            if self.interpreted and self.kernels[0].device != "cpu" and isinstance(fault, KernelError):
                raise DeviceError(f"it cannot be declared without its device ({fault})") from fault
            key = f"{type, self.backend.device.kind, self.dtype}, library {self.library!r}"
            hint = HINT if variant and variant.stretched else ""
            raise AssertionError(f"{key}: {fault}\non {title}{hint}:\n{case}") from fault.__cause__

    def check_case(
        self, trial: Trial, case: Case, title: str, variant: Variant | None = None, was_finite: bool = False
    ) -> bool:
        """Returns whether all outputs are finite."""
        stretched = bool(variant and variant.stretched)
        with self.blaming(self.op.type, title, case, variant):
            outputs, slack = self.results(trial.forward, case, {}, stretched)
            wanted = self.wanted(case, guessed=bool(variant))
            for slot in wanted.keys() - outputs.keys():
                raise Fault(f"the reference gives {slot}, but the outputs are {', '.join(outputs)}")
            for slot, output in outputs.items():
                if slot in wanted:
                    check_value(slot, output, wanted[slot], "the reference", bool(variant), slack[slot])
                elif was_finite and variant and variant.stays_finite and not np.isfinite(output.data).all():
                    at = first(~np.isfinite(output.data))
                    raise Fault(f"{slot}{at} is not finite; if that is meant, pass a reference that says so")
            if not wanted and trial.exact:
                for slot, value in trial.exact.values(case.cast(self.op, "float64")).items():
                    check_value(slot, outputs[slot], value, "the CPU's float64 kernel", slack=slack[slot])
        if trial.wrt and not self.not_derived:
            with self.blaming(self.op.grad.type, title, case, variant):
                precise = all(k in wanted and np.asarray(wanted[k]).dtype == float for k in trial.targets)
                try:
                    self.check_gradients(trial, case, outputs, precise, variant)
                except NotDerivedError as error:
                    self.not_derived = str(error)
        return all(np.isfinite(output.data).all() for output in outputs.values())

    def results(
        self, plan: GuardedPlan, case: Case, seeds: dict[str, LoDTensor], stretched: bool
    ) -> tuple[dict[str, LoDTensor], dict[str, float]]:
        """A plan's fetches, and the slack of each: how much further rounding may put it off."""
        results = (plan.once if self.interpreted else plan.checked)(labelled(case.inputs) | seeds)
        try:
            nudged = plan.once(labelled(stretching.nudged(case).inputs) | seeds) if stretched else results
        except MiniflowError:  # the op takes only exact values, such as labels
            nudged = results
        return results, {label: slack_of(results[label], nudged[label]) for label in results}

    def wanted(self, case: Case, guessed: bool) -> dict[str, Any]:
        """The reference's outputs. It need not cope with a case that its author did not write."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return call_reference(self.reference, self.op, case) if self.reference else {}
        except Exception:
            if guessed:
                return {}
            raise

    def check_gradients(
        self,
        trial: Trial,
        case: Case,
        outputs: dict[str, LoDTensor],
        referenced: bool,
        variant: Variant | None,
    ) -> None:
        """Slopes come from the float64 kernel, else from a float64 reference, else from the kernel itself."""
        random, stretched = np.random.default_rng(0), bool(variant and variant.stretched)
        weights = {
            slot: random.uniform(0.5, 1.5, outputs[slot].shape) * random.choice([-1, 1], outputs[slot].shape)
            for slot in trial.targets
        }
        seeds = {grad_var_name(k): LoDTensor(np.asarray(v, outputs[k].dtype)) for k, v in weights.items()}
        if self.interpreted:  # only look for bad accesses; the slopes are checked on the device
            for _, plan in trial.backward[-1 if variant else 0 :]:
                plan.once(labelled(case.inputs) | seeds)
            return
        gradients = []
        for wrt, plan in trial.backward:
            results, slack = self.results(plan, case, seeds, stretched)
            for slot, output in outputs.items():
                unchanged(slot, output, results[slot])
            for label in wrt:
                name = grad_var_name(label)
                gradients.append(Gradient(label, results[name], len(wrt) > 1, slack[name]))

        function: Callable[[Case], Mapping[str, Any]] = (trial.exact or trial).values
        if not trial.exact and referenced and self.reference:
            function = partial(call_reference, self.reference, self.op)
        dtype = "float64" if trial.exact or referenced else self.dtype
        if dtype == "float64" or not stretched:  # float32 is too coarse for differences of long sums
            weights = {slot: seeds[grad_var_name(slot)].data for slot in weights}
            most = FEW_SLOPES if stretched else MAX_SLOPES
            check_slopes(function, case.cast(self.op, dtype), weights, gradients, most)
