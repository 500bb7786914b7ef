"""check_op: every kernel of an op, against its reference and against finite differences."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from miniflow import backends
from miniflow.core.dtypes import FLOATS, dtype_name
from miniflow.core.errors import DeviceError, MiniflowError
from miniflow.core.grad import GradOp
from miniflow.core.op import Op
from miniflow.core.registry import registry
from miniflow.core.tensor import LoDTensor
from miniflow.core.variable import grad_var_name
from miniflow.testing.compare import check_slopes, check_value
from miniflow.testing.guarded import Fault, first, unchanged
from miniflow.testing.references import Reference, call_reference, known
from miniflow.testing.sampling import Case, Sample, as_sample
from miniflow.testing.trial import Trial, labelled


def check_op(
    op: Op | GradOp | str,
    samples: Iterable[Any] | None = None,
    reference: Reference | None = None,
    *,
    device: str | None = None,
    dtype: str | None = None,
) -> None:
    """Check each kernel of an op that can run here, or only those of one device or dtype.

    A sample is the op's arguments, as a tuple or a dict, with arrays or LoDTensors for its inputs. Each is
    also tried with empty sequences and as an empty batch. `reference` takes the same arguments and returns
    the outputs; without one, kernels are compared with the CPU's float64 one. Raises AssertionError.
    """
    if not isinstance(op, Op):
        op = registry.owner(op if isinstance(op, str) else op.type)
    own_samples, own_reference = known(op)
    if isinstance(samples, Mapping | Sample | LoDTensor | np.ndarray):
        samples = [samples]
    chosen = own_samples if samples is None else [*map(as_sample, samples)]
    kernels = list(_kernels(op, device, dtype and dtype_name(dtype)))
    if not kernels:
        raise AssertionError(f"{op.type} has no kernel to check; its keys are {registry.keys_of(op.type)}")
    for kernel in kernels:
        checker = _Checker(op, reference or own_reference, *kernel)
        try:
            checker.check(chosen)
        except DeviceError as error:  # from planning: a running kernel's errors are faults
            if checker.library == "plain":
                raise
            warnings.warn(f"library {checker.library!r} is not checked: {error}", stacklevel=2)


def _kernels(op: Op, device: str | None, dtype: str | None) -> Iterator[tuple[str, str, str]]:
    """Each (device, dtype, library) that the op or its gradient is registered for, and that can run."""
    keys = registry.keys_of(op.type) + [key for key in registry.keys_of(op.grad.type) if key[2] in FLOATS]
    for kind, type, library in sorted({(*key[1:], name) for key in keys for name in registry.libraries(key)}):
        if dtype not in (None, type) or (device and backends.find(device).device.kind != kind):
            continue
        try:
            backends.find(device or kind)
        except DeviceError:
            continue
        yield device or kind, type, library


class _Checker:
    def __init__(self, op: Op, reference: Reference | None, device: str, dtype: str, library: str) -> None:
        self.op, self.reference = op, reference
        self.backend, self.dtype, self.library = backends.find(device), dtype, library

    def check(self, samples: list[Sample]) -> None:
        ran: set[tuple[str, str]] = set()
        for number, sample in enumerate(samples):
            if self.dtype not in sample.dtypes:
                continue
            case = Case.of(self.op, sample).cast(self.op, self.dtype)
            with self.blaming(self.op.type, f"sample {number}", case):
                trial = Trial(self.op, case, self.backend, self.library)
                exact = trial.exact()
            finite = self.check_case(trial, exact, case, f"sample {number}")
            variants = {
                "with empty sequences": case.with_empty_sequences(),
                "as an empty batch": case.as_empty_batch(),
            }
            for how, guesses in variants.items():
                if variant := _best(trial, guesses):
                    stays_finite = finite and how == "with empty sequences"
                    self.check_case(trial, exact, variant, f"sample {number} {how}", True, stays_finite)
            ran |= trial.kernels
        for type in (self.op.type, self.op.grad.type) if self.dtype in FLOATS else (self.op.type,):
            key = type, self.backend.device.kind, self.dtype
            if registry.libraries(key) and (type, self.dtype) not in ran:
                why = "no grad maker appends it" if ran and type != self.op.type else "pass samples=[...]"
                raise AssertionError(f"no sample runs the kernel {key}; {why}")

    @contextmanager
    def blaming(self, type: str, title: str, case: Case) -> Iterator[None]:
        try:
            yield
        except DeviceError:
            raise
        except MiniflowError as fault:
            key = f"{type, self.backend.device.kind, self.dtype}, library {self.library!r}"
            raise AssertionError(f"{key}: {fault}\non {title}:\n{case}") from fault.__cause__

    def check_case(
        self,
        trial: Trial,
        exact: Trial | None,
        case: Case,
        title: str,
        guessed: bool = False,
        finite: bool = False,
    ) -> bool:
        """Returns whether all outputs are finite. With `finite`, those without a reference must be."""
        with self.blaming(self.op.type, title, case):
            outputs = trial.forward.checked(labelled(case.inputs))
            wanted = self.wanted(case, guessed)
            for slot in wanted.keys() - outputs.keys():
                raise Fault(f"the reference gives {slot}, but the outputs are {', '.join(outputs)}")
            for slot, output in outputs.items():
                if slot in wanted:
                    check_value(slot, output, wanted[slot], "the reference", guessed)
                elif finite and not np.isfinite(output.data).all():
                    at = first(~np.isfinite(output.data))
                    raise Fault(f"{slot}{at} is not finite; if that is meant, pass a reference that says so")
            if not wanted and exact:
                for slot, value in exact.values(case.cast(self.op, "float64")).items():
                    check_value(slot, outputs[slot], value, "the CPU's float64 kernel")
        if trial.wrt:
            with self.blaming(self.op.grad.type, title, case):
                precise = all(k in wanted and np.asarray(wanted[k]).dtype == float for k in trial.targets)
                self.check_gradients(trial, exact, case, outputs, precise)
        return all(np.isfinite(output.data).all() for output in outputs.values())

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
        self, trial: Trial, exact: Trial | None, case: Case, outputs: dict[str, LoDTensor], referenced: bool
    ) -> None:
        """Slopes come from the float64 kernel, else from a float64 reference, else from the kernel itself."""
        random = np.random.default_rng(0)
        weights = {
            slot: random.uniform(0.5, 1.5, outputs[slot].shape) * random.choice([-1, 1], outputs[slot].shape)
            for slot in trial.targets
        }
        seeds = {grad_var_name(k): LoDTensor(np.asarray(v, outputs[k].dtype)) for k, v in weights.items()}
        gradients = []
        for wrt, plan in trial.backward:
            results = plan.checked(labelled(case.inputs) | seeds)
            for slot, output in outputs.items():
                unchanged(slot, output, results[slot])
            gradients += [(label, results[grad_var_name(label)], len(wrt) > 1) for label in wrt]

        function: Callable[[Case], Mapping[str, Any]] = (exact or trial).values
        if not exact and referenced and self.reference:
            function = partial(call_reference, self.reference, self.op)
        precise = case.cast(self.op, "float64" if exact or referenced else self.dtype)
        check_slopes(function, precise, {k: seeds[grad_var_name(k)].data for k in weights}, gradients)


def _best(trial: Trial, guesses: Iterable[Case]) -> Case | None:
    """The first guess that runs, or else one on which a kernel fails. None if the op refuses them all."""
    failed = None
    for guess in guesses:
        try:
            trial.forward.once(labelled(guess.inputs))
            return guess
        except MiniflowError as error:
            if isinstance(error, Fault) or "is out of bounds" in str(error):
                failed = failed or guess
    return failed
