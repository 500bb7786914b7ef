"""`miniflow demo`: learn to find a function of the standard library from a sentence that describes it."""
