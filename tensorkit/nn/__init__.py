"""Small models: layers, losses, optimizers, training and model files."""

from tensorkit.nn.first_order import SGD, Adam
from tensorkit.nn.history import History
from tensorkit.nn.layer import Layer
from tensorkit.nn.layers import (
    Activation,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    PReLU,
    Residual,
    Sequential,
    TransformPath,
)
from tensorkit.nn.lbfgs import LBFGS
from tensorkit.nn.levenberg import LevenbergMarquardt
from tensorkit.nn.losses import Huber
from tensorkit.nn.normalization import BatchNorm, LayerNorm, Standardize
from tensorkit.nn.saving import load
from tensorkit.nn.schedules import CosineDecay, ExponentialDecay
from tensorkit.nn.trainer import Trainer

__all__ = [
    "LBFGS",
    "SGD",
    "Activation",
    "Adam",
    "BatchNorm",
    "CosineDecay",
    "Dense",
    "Dropout",
    "Embedding",
    "ExponentialDecay",
    "Flatten",
    "History",
    "Huber",
    "Layer",
    "LayerNorm",
    "LevenbergMarquardt",
    "PReLU",
    "Residual",
    "Sequential",
    "Standardize",
    "Trainer",
    "TransformPath",
    "load",
]
