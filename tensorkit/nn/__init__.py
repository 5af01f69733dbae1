"""Small models: layers, losses, optimizers, training and model files."""

from tensorkit.nn.attention import MultiHeadAttention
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
)
from tensorkit.nn.lbfgs import LBFGS
from tensorkit.nn.levenberg import LevenbergMarquardt
from tensorkit.nn.losses import CrossEntropy, Huber
from tensorkit.nn.normalization import BatchNorm, LayerNorm, Rescale, Standardize
from tensorkit.nn.paths import LogSignature, Signature, TransformPath
from tensorkit.nn.recurrent import GRU, LSTM, Recurrent
from tensorkit.nn.saving import load
from tensorkit.nn.schedules import CosineDecay, ExponentialDecay
from tensorkit.nn.trainer import Trainer
from tensorkit.nn.windowed import Conv1d, LastStep, MaxPool, MeanPool

__all__ = [
    "GRU",
    "LBFGS",
    "LSTM",
    "SGD",
    "Activation",
    "Adam",
    "BatchNorm",
    "Conv1d",
    "CosineDecay",
    "CrossEntropy",
    "Dense",
    "Dropout",
    "Embedding",
    "ExponentialDecay",
    "Flatten",
    "History",
    "Huber",
    "LastStep",
    "Layer",
    "LayerNorm",
    "LevenbergMarquardt",
    "LogSignature",
    "MaxPool",
    "MeanPool",
    "MultiHeadAttention",
    "PReLU",
    "Recurrent",
    "Rescale",
    "Residual",
    "Sequential",
    "Signature",
    "Standardize",
    "Trainer",
    "TransformPath",
    "load",
]
