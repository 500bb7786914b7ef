import numpy as np

from miniflow.testing import NESTED, Sample, Value, ragged, reference


@reference("sequence_erase", Sample(ragged([2, 5, 2, 7, 3, 5, 1], NESTED), [2, 3]))
def sequence_erase(x: Value, tokens: tuple[int, ...]) -> object:
    return x.map(lambda ids: ids[np.isin(ids.ravel(), tokens, invert=True)])
