"""A back end that runs the typed tree in Python, and watches every access."""
