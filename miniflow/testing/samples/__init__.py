"""The built-in ops' references and samples. The files match those of `ops`, and load on first use.

A reference takes the op's own arguments, with each input as a `Value`, and returns its outputs: one,
a tuple, or a dict by slot, which may hold side outputs. Returning a LoDTensor checks the LoD too.

`check_op` casts a sample's floats to each kernel's dtype, and also tries it with empty sequences and as
an empty batch. Every new width from 16 up, and every new choice of attributes, costs a compilation.
"""
