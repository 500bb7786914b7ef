"""Text encoders from Hugging Face checkpoints. docs/pretrained.md shows their use."""

from miniflow.pretrained.encoder import Encoder, load
from miniflow.pretrained.tokenizer import Tokenizer

__all__ = ["Encoder", "Tokenizer", "load"]
