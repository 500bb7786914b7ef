"""Compare published checkpoints with transformers and sentence-transformers. It needs those, and the network.

python tests/compare_published.py NAME_OR_FOLDER...
"""

import sys

import numpy as np
import torch
import transformers

import miniflow as mf
from miniflow.pretrained import checkpoint

TOLERANCE = 1e-4
TEXTS = [
    "Angela Merkel visited Paris, but her card wasn't accepted.",
    "",
    "  Crème brûlée in 東京 costs £5 🙂\n[MASK] <mask> <pad> ",
    "The transfer is still pending. " * 120,  # past every model's limit
]
PAIRS = ["Where was she?", "Is anything there?", "How much is it, and why? " * 150, "When?"]
CLASSIFIERS = {
    "ForSequenceClassification": transformers.AutoModelForSequenceClassification,
    "ForTokenClassification": transformers.AutoModelForTokenClassification,
}


def errors(name):
    """The largest difference in the tokens' rows, and in the head's output if there is a head."""
    encoder, folder = mf.pretrained.load(name), checkpoint.find(name, None, checkpoint.SETTINGS)
    (architecture,) = transformers.AutoConfig.from_pretrained(folder).architectures
    classifier = next((auto for end, auto in CLASSIFIERS.items() if architecture.endswith(end)), None)
    model = (classifier or transformers.AutoModel).from_pretrained(folder, dtype=torch.float32).eval()
    tokenizer, found = transformers.AutoTokenizer.from_pretrained(folder), {}
    if not classifier and (folder / "modules.json").exists():
        from sentence_transformers import SentenceTransformer

        sentences = SentenceTransformer(str(folder), device="cpu").float()
        tokenizer = sentences.tokenizer
        found["sentences"] = abs(sentences.encode(TEXTS, batch_size=1) - encoder.predict(TEXTS)).max()

    for texts, pairs in (TEXTS, None), (TEXTS, PAIRS):
        ours, theirs = encoder.tokenize(texts, pairs), tokenizer(texts, pairs, truncation=True)
        assert ours["ids"].tolist() == theirs["input_ids"], "the ids differ"
        assert ours["types"].tolist() == theirs.get("token_type_ids", ours["types"].tolist()), (
            "the types differ"
        )
    texts, pairs = TEXTS[:3], PAIRS[:3]
    outputs = [
        model(**tokenizer([text], [pair], truncation=True, return_tensors="pt"), output_hidden_states=True)
        for text, pair in zip(texts, pairs, strict=True)
    ]
    with mf.Program() as program:
        out = encoder(*(mf.data(feed, [-1], "int64", lod_level=1) for feed in ("ids", "types")))
    (rows,) = mf.Executor().run(program, encoder.tokenize(texts, pairs), [out])
    found["rows"] = abs(np.vstack([output.hidden_states[-1][0] for output in outputs]) - rows).max()
    if classifier:
        logits = np.vstack([output.logits[0] for output in outputs])
        found["logits"] = abs(logits - encoder.predict(texts, pairs)).max()
    return found


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    agree = []
    for name in sys.argv[1:]:
        found = errors(name)
        print(name, *(f"{part} {error:.1e}" for part, error in found.items()), sep="  ", flush=True)
        agree += [error <= TOLERANCE for error in found.values()]
    sys.exit(0 if agree and all(agree) else 1)
