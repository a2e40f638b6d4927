"""Reads and replaces the matrix of a linear layer in a graph."""

from torch import fx

from aotpack.builder.graph import arguments_of, weight_of
from aotpack.builder.weights import Matrix


def matrix_of(linear: fx.Node) -> Matrix:
    matrix: Matrix = weight_of(arguments_of(linear)["weight"])
    return matrix


def set_matrix(linear: fx.Node, matrix: Matrix) -> None:
    arguments_of(linear)["weight"].meta["weight"] = matrix
