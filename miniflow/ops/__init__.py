"""What each op means: its signature, its shape and LoD inference, and its grad-op maker."""
