"""A script with everything that resuming must find again. `saved/unnamed1.safetensors` is its third step."""

import miniflow as mf
from miniflow import layers as L
from miniflow import optimizer as O

FEED = {"text": [[4, 8, 5], [6], [3, 2]], "label": [[0], [1], [1]]}


def script(seed=None, widths=(4, 4), dropout=True, train=True):
    """Unnamed layers, some of one shape, with two dropouts and two optimizers on schedules."""
    with mf.Program(seed) as program:
        hidden = L.sequence_pool(L.embedding(mf.data("text", [-1], "int64", lod_level=1), [10, 4]), "sum")
        for width in widths:
            hidden = L.fc(hidden, width, "tanh")
            hidden = L.dropout(hidden, 0.25) if dropout else hidden
        logits = L.fc(hidden, 2, name="out").named("logits")
        loss = L.mean(L.softmax_with_cross_entropy(logits, mf.data("label", [-1, 1], "int64"))).named("loss")
        if train:
            pairs = mf.append_backward(loss)
            O.Adam(O.warmup(O.cosine_decay(0.05, 20), 2), clip_norm=1).apply_gradients(pairs)
            O.Adam(O.linear_decay(0.01, 10), beta1=0.5).apply_gradients(pairs[:2])
    return program


def losses(program, scope, steps=3):
    executor = mf.Executor(scope=scope)
    return [float(executor.run(program, FEED, ["loss"])[0]) for _ in range(steps)]
