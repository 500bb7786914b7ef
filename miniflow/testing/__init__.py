"""`check_op`, the one checker for built-in ops and yours, and the helpers that write its samples."""

from miniflow.testing.checker import check_op
from miniflow.testing.references import Value, expected, reference
from miniflow.testing.report import Report
from miniflow.testing.sampling import LENGTHS, NESTED, Sample, floats, ints, ragged
