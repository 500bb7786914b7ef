"""Search BANKING77's questions with a pretrained encoder, fine-tune it on their intents, and save it.

It prints NDCG@10 before and after, as similar_questions.py does, and the accuracy on the test split. The
model that it saves needs neither the hub nor the checkpoint, and the accuracy is that of the saved files.

    python examples/fine_tune_encoder.py FOLDER

FOLDER holds train.csv and test.csv, gzipped or not, from banking_data/ in
https://github.com/PolyAI-LDN/task-specific-datasets (Casanueva et al., 2020; CC BY 4.0).
"""

import argparse
import json
from pathlib import Path

import numpy as np
from similar_questions import as_lists, read
from tqdm import tqdm

import miniflow as mf
from miniflow import layers as L

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS, BATCH, RATE = 3, 32, 2e-4
SHARPNESS = 20  # multiplies cosines before their softmax


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def ndcg_at_10(queries: mf.Variable, documents: mf.Variable, relevant: mf.Variable) -> mf.Variable:
    return L.ndcg(as_lists(queries @ documents.T), as_lists(relevant), k=10).mean()


def search(
    encoder: mf.pretrained.Encoder, train: np.ndarray, test: np.ndarray, executor: mf.Executor | None = None
) -> tuple[float, np.ndarray]:
    """NDCG@10 with the test questions as queries, and the training questions' vectors."""
    documents, queries = (
        unit(np.asarray(encoder.predict(s[:, 0], executor=executor))) for s in (train, test)
    )
    return float(mf.evaluate(ndcg_at_10, queries, documents, test[:, 1, None] == train[:, 1])), documents


def fine_tune(
    encoder: mf.pretrained.Encoder, texts: np.ndarray, labels: np.ndarray, centres: np.ndarray, epochs: int
) -> tuple[mf.Program, mf.Executor]:
    """Draw each text's vector towards that of its intent, which starts at `centres`."""
    steps = epochs * -(-len(texts) // BATCH)
    with mf.Program(seed=0) as program:
        ids = mf.data("ids", [-1], "int64", lod_level=1)
        vectors = L.l2_normalize(encoder.head(encoder(ids, dropout=True)))
        intents = L.l2_normalize(mf.parameter("intents", centres.shape, init=centres))
        logits = (SHARPNESS * L.matmul(vectors, intents, trans_y=True)).named("logits")
        loss = L.mean(L.softmax_with_cross_entropy(logits, mf.data("label", [-1, 1], "int64")))
        rate = mf.optimizer.warmup(mf.optimizer.linear_decay(RATE, steps), steps // 10 + 1)
        mf.optimizer.AdamW(rate, lazy=True).minimize(loss)  # lazy: only the batch's words are updated

    executor, rng = mf.Executor(), np.random.default_rng(0)
    columns = {"ids": encoder.tokenize(texts)["ids"], "label": labels[:, None]}
    with tqdm(total=steps, unit="step") as progress:
        for _ in range(epochs):
            for feed in mf.batches(columns, BATCH, seed=rng):
                progress.set_postfix(loss=float(executor.run(program, feed, [loss])[0]), refresh=False)
                progress.update()
    return program, executor


def classify(saved: Path, texts: np.ndarray) -> np.ndarray:
    """The intent of each text, from the saved files alone."""
    model, scope = mf.load(saved / "model.safetensors")
    ids = mf.pretrained.Tokenizer.load(saved / "tokenizer.json")(texts)["ids"]
    names, executor = json.loads((saved / "intents.json").read_text("utf-8")), mf.Executor(scope=scope)
    feeds = mf.batches({"ids": ids}, rows=2048, shuffle=False)
    logits = np.concatenate([executor.run(model, feed, ["logits"])[0] for feed in feeds])
    return np.array(names)[logits.argmax(axis=1)]


def main(folder: Path, model: str, out: Path, epochs: int, sample: int | None) -> None:
    rng = np.random.default_rng(0)
    train, test = (rng.permutation(read(folder, split))[:sample] for split in ("train", "test"))
    names, labels = np.unique(train[:, 1], return_inverse=True)
    encoder = mf.pretrained.load(model)
    out.mkdir(parents=True, exist_ok=True)
    if any(out.iterdir()):
        raise SystemExit(f"{out} is not empty; name another folder with --out")

    ndcg, documents = search(encoder, train, test)
    print(f"NDCG@10 before fine-tuning: {ndcg:.3f}")
    centres = unit(np.stack([documents[labels == label].mean(axis=0) for label in range(len(names))]))
    program, executor = fine_tune(encoder, train[:, 0], labels, centres, epochs)

    mf.save(out / "model.safetensors", program.prune("logits"), executor.scope)
    encoder.tokenizer.save(out / "tokenizer.json")
    (out / "intents.json").write_text(json.dumps(names.tolist()), "utf-8")
    print(f"Test accuracy of the model in {out}: {np.mean(classify(out, test[:, 0]) == test[:, 1]):.3f}")
    print(f"NDCG@10 after fine-tuning: {search(encoder, train, test, executor)[0]:.3f}")


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError
    return number


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder of the CSV files")
    parser.add_argument("--model", default=MODEL, help="a sentence encoder's name or folder (%(default)s)")
    parser.add_argument("--out", type=Path, default="intent_model", help="where to save (%(default)s)")
    parser.add_argument("--epochs", type=positive, default=EPOCHS, help="(%(default)s)")
    parser.add_argument("--sample", type=positive, metavar="N", help="use only N questions of each split")
    try:
        main(**vars(parser.parse_args()))
    except (mf.MiniflowError, OSError) as error:
        raise SystemExit(error) from None
