"""Reverse-mode differentiation of a translated body.

`ssa` restates the body so that every value has one definition. `reverse` goes through that form backwards,
by the table in `rules`. The forward values that it needs are computed again, or come from `tapes`, and
`shadows` holds the gradients of memory. `gradient` makes a body of the result.
"""

from miniflow.jit.derive.gradient import Gradient, Request, derive
from miniflow.jit.derive.interface import Source
from miniflow.jit.derive.ssa import NotDerivedError, refusal
