"""A backend that runs every operation on fast kernels and on the reference, and compares them."""

import dataclasses
from collections import defaultdict

import torch

from stages.batch import Batch
from stages.kernels.operands import Matrix, Residual
from stages.kernels.reference import Kernels

OPERATIONS = "embed unpack project add add_norm mix mlp moe gated_delta attend add_ngrams"


class Twins:
    """Both get the fast kernels' inputs, so errors do not add up. Each keeps its own state."""

    graphs = False

    def __init__(self, fast):
        self._fast, self._reference = fast, Kernels(fast.device, exact=False)
        self._twins = {}
        self.errors = defaultdict(list)  # operation: each row's error, relative to its norm

    def __getattr__(self, name):
        operation = getattr(self._fast, name)
        if name not in OPERATIONS.split():
            return operation

        def both(*args):
            result = operation(*args)
            if not self._compiling:
                expected = getattr(self._reference, name)(*map(self._twin, args))
                for got, want in zip(_tensors(result), _tensors(expected), strict=True):
                    error = (got.float() - want).norm(dim=1) / want.norm(dim=1).clamp_min(1e-6)
                    self.errors[name] += error.nan_to_num(nan=float("inf")).tolist()
            return result

        return both

    _compiling = False

    def compile(self, windows, progress):
        self._compiling = True
        self._fast.compile(windows, progress)
        self._compiling = False

    def place(self, packed):
        matrix = self._fast.place(packed)
        self._twins[id(matrix)] = self._reference.place(packed)
        return matrix

    def _twin(self, value):
        if isinstance(value, Matrix):
            return self._twins[id(value)]
        if isinstance(value, torch.Tensor) and value.dtype == torch.float16:
            return value.float()
        if isinstance(value, dict):
            if id(value) not in self._twins:
                self._twins[id(value)] = {name: torch.empty_like(t) for name, t in value.items()}
            return self._twins[id(value)]
        if isinstance(value, list):
            return [self._twin(each) for each in value]
        if dataclasses.is_dataclass(value) and not isinstance(value, Batch | Residual):
            return type(value)(**{name: self._twin(each) for name, each in vars(value).items()})
        return value


def _tensors(result):
    if isinstance(result, tuple):
        return [tensor for part in result if part is not None for tensor in _tensors(part)]
    return [result]
