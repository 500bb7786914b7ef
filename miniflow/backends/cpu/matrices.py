"""Matrices as the CPU's `dot` sees them: by their strides, so that a transposed one is like any other."""

from typing import Any

from miniflow.jit.function import helper

# A view, the index of the first element, the stride from row to row, and the stride from column to column.
Matrix = Any


@helper
def element(matrix: Matrix, row: int, column: int) -> float:
    view, start, row_stride, column_stride = matrix
    return view[start + row * row_stride + column * column_stride]


@helper
def put(matrix: Matrix, row: int, column: int, value: float) -> None:
    view, start, row_stride, column_stride = matrix
    view[start + row * row_stride + column * column_stride] = value


@helper
def starting_at(matrix: Matrix, row: int, column: int) -> Matrix:
    """`matrix[row:, column:]`."""
    view, start, row_stride, column_stride = matrix
    return view, start + row * row_stride + column * column_stride, row_stride, column_stride


@helper
def transposed(matrix: Matrix) -> Matrix:
    view, start, row_stride, column_stride = matrix
    return view, start, column_stride, row_stride


@helper
def is_row_major(matrix: Matrix) -> bool:
    return matrix[3] == 1


@helper
def row_major(matrix: Matrix) -> Matrix:
    """The same matrix, once it is known to be row-major. Loops along its rows then load whole vectors."""
    view, start, row_stride, _ = matrix
    return view, start, row_stride, 1
