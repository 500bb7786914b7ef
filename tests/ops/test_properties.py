"""Any call of any op gives its reference's answer and a true gradient, or is refused."""

import warnings

import numpy as np
import pytest
from fuzzing import FUZZ, pick, reloaded, tally
from mutations import MUTATIONS, laid_out

import miniflow as mf
from miniflow.core.errors import CompileError, KernelError
from miniflow.core.grad import differentiable_inputs
from miniflow.testing.compare import check_value
from miniflow.testing.references import call_reference, known
from miniflow.testing.sampling import Case
from miniflow.testing.trial import labelled

OPS = sorted(type for type, op in mf.registry.ops.items() if op.built_in)
# Given an infinity, these may say NaN where their reference does not, and tags cannot say NaN at all.
ONLY_FINITE = {"adam", "crf_decoding", "layer_norm", "linear_chain_crf"}
STEP = 1e-6
ANSWERS = 2 * FUZZ  # that each op must give, in four times as many calls
# These tie their inputs so closely that several changes nearly always break a rule, so most calls get one.
STRICT = {"lstm", "scan", "sequence_attention", "sequence_slice"}


def mutated(op, random):
    sample = pick(random, known(op)[0])
    dtypes = [d for d in sample.dtypes if mf.registry.libraries((op.type, "cpu", d))]
    case = Case.of(op, sample).cast(op, pick(random, dtypes + ["float32"] * 9 * ("float32" in dtypes)))
    for _ in range(pick(random, [1, 1, 1, 2] if op.type in STRICT else [1, 2, 2, 3])):
        case = pick(random, [*MUTATIONS.values()])(op, case, random)
    return case


def declared(case, random):
    """Variables for the inputs. Either the rows are left open, or all sizes, or none."""
    open_axes = pick(random, [1] * 6 + [99, 0])

    def declare(label, t):
        count = open_axes * (open_axes > 1 or case.is_batch(t))
        shape = [-1 if axis < count else size for axis, size in enumerate(t.shape)]
        return mf.data(label, shape, t.dtype, len(t.lod))

    variables = (declare(*item) for item in labelled(case.inputs).items())
    return {
        slot: [next(variables) for _ in held] if isinstance(held, tuple) else next(variables)
        for slot, held in case.inputs.items()
    }


def answer(op, case):
    with warnings.catch_warnings(action="ignore"):
        return call_reference(known(op)[1], op, case)


def check_call(op, case, random):
    """Returns what became of the call."""
    feed = {label: laid_out(tensor, random) for label, tensor in labelled(case.inputs).items()}
    executor = mf.Executor(check_bounds=True, fuse=not random.integers(8))
    try:
        with mf.Program(seed=0) as program:
            operation = op.append(declared(case, random), case.attrs)
        outputs = labelled(operation.outputs)
        results = dict(zip(outputs, executor.run(program, feed, [*outputs.values()]), strict=True))
    except mf.MiniflowError as error:
        if isinstance(error, KernelError | CompileError) or "is out of bounds" in str(error):
            raise
        return "refused"
    if not random.integers(4):
        check_reloaded(program, feed, outputs, results, by_pickle=not random.integers(3))
    # Where a NaN or an infinity makes the reference say NaN, there is often no one right answer.
    finite = all(np.isfinite(tensor.data).all() for tensor in case.tensors)
    wanted = answer(op, case) if finite or op.type not in ONLY_FINITE else {}
    for slot, value in wanted.items():
        check_value(slot, results[slot], value, "the reference", guessed=not finite)

    targets = [slot for slot in op.outputs if outputs[slot].dtype in mf.FLOATS]
    wrt = [v for held in differentiable_inputs(operation).values() for v in held if v.dtype in mf.FLOATS]
    wrt = [v for v in wrt if v.name in feed]  # and not the cast of a bool
    if not (op.maker and targets and wrt):
        return "answered"
    wrt = wrt if random.integers(8) else [pick(random, wrt)]
    weights = {f"weight of {slot}": random.normal(size=results[slot].shape) for slot in targets}
    with program:
        seeds = [mf.data(f"weight of {slot}", outputs[slot].shape, outputs[slot].dtype) for slot in targets]
        gradients = mf.gradients([outputs[slot] for slot in targets], wrt, seeds)
    for variable, gradient in zip(wrt, executor.run(program, feed | weights, gradients), strict=True):
        assert gradient.shape == feed[variable.name].shape
        if finite and all(np.asarray(wanted[slot]).dtype == float for slot in targets):
            check_slope(op, case, variable.name, gradient.data, targets, weights.values(), random)
    return "answered with gradients"


def check_reloaded(program, feed, outputs, results, by_pickle):
    """Odd attributes and sizes survive a file too."""
    program, scope = reloaded(program, mf.Scope(), by_pickle)
    names = [variable.name for variable in outputs.values()]
    again = mf.Executor(scope=scope, check_bounds=True).run(program, feed, names)
    for slot, result in zip(outputs, again, strict=True):
        check_value(slot, result, results[slot], "the program before it was saved")


def check_slope(op, case, label, gradient, targets, weights, random):
    """Along a random direction, the gradient gives the reference's slope, unless there is a kink."""
    case = case.mapped(
        lambda t: mf.LoDTensor(t.data.astype(float if t.dtype.kind == "f" else t.dtype), t.lod)
    )
    values, direction = labelled(case.inputs)[label].data, random.normal(size=gradient.shape)
    start, heights = values.copy(), []
    with np.errstate(all="ignore"):
        for step in -STEP, 0, STEP:
            values[...] = start + step * direction
            outputs = answer(op, case)
            pairs = zip(targets, weights, strict=True)
            heights.append(sum(np.vdot(np.asarray(outputs[slot]), weight) for slot, weight in pairs))
        slopes = np.diff(heights) / STEP
    if np.isfinite(slopes).all() and np.isclose(*slopes, rtol=1e-3, atol=1e-4):
        terms = gradient * direction
        slack = 1e-3 * (np.nansum(np.abs(terms)) + 1) + 1e-8 * abs(heights[1])
        assert abs(terms.sum() - slopes.mean()) <= slack, f"the gradient of {label}"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("type", OPS)
@pytest.mark.generated
def test_a_share_of_calls_is_answered_rightly_and_the_rest_refused(type):
    op, answers = mf.registry.op(type), 0
    attempts = 4 * ANSWERS + 12  # with room for a run of bad luck
    for seed in range(attempts):
        case = mutated(op, random := np.random.default_rng([seed, *type.encode()]))
        try:
            tally(outcome := check_call(op, case, random))
        except Exception as error:
            error.add_note(f"call {seed}:\n{case}")
            raise
        if (answers := answers + (outcome != "refused")) == ANSWERS:
            return
    pytest.fail(f"only {answers} of {attempts} calls were answered")
