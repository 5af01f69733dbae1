"""Two operators written outside tensorkit. Each runs on the CPU and on CUDA from the same code."""

import tensorkit as tk
from tensorkit import Ops
from tensorkit.typing import Builder, Tensor


def snake_slopes(x, frequency, result):
    wave = Ops.sin(2 * frequency * x)
    return 1 + wave, (x * wave - Ops.sqr(Ops.sin(frequency * x)) / frequency) / frequency


@tk.scalar_op(derivative=snake_slopes)
def snake(x, frequency):
    """A periodic activation, for a frequency other than 0. Like any scalar op, it fuses."""
    return x + Ops.sqr(Ops.sin(frequency * x)) / frequency


def moving_average_shape(x, decay):
    if x.ndim != 3:
        raise ValueError(f"moving_average: x must be (batch, steps, channels), not {x.shape}")
    if decay.shape != x.shape[2:]:
        raise ValueError(
            f"moving_average: x of shape {x.shape} needs one decay for each channel, "
            f"not shape {decay.shape}"
        )
    if x.dtype != decay.dtype or not x.is_float:
        raise TypeError(
            f"moving_average: x and decay need one float dtype, not {x.dtype} and {decay.dtype}"
        )
    return x


@tk.kernel
def moving_average_kernel(k: Builder, x: Tensor, decay: Tensor, out: Tensor):
    batch, steps, channels = x.shape
    # Each lane takes one channel of one series. Channels lie side by side, so loads are vectors.
    for series, channel in k.elements(batch, channels):
        kept = decay[channel]
        level = k.variable(0, x.dtype)
        for step in k.range(steps):
            level.value = kept * level.value + (1 - kept) * x[series, step, channel]
            out[series, step, channel] = level.value


@tk.kernel
def moving_average_gradients_kernel(k, grad, x, decay, result, grad_x, grad_decay):
    batch, steps, channels = x.shape
    for series, channel in k.elements(batch, channels):
        kept = decay[channel]
        grad_level, total = k.variable(0, x.dtype), k.variable(0, x.dtype)
        for step in k.range(steps - 1, -1, -1):
            grad_level.value = grad[series, step, channel] + kept * grad_level.value
            grad_x[series, step, channel] = (1 - kept) * grad_level.value
            total.value -= grad_level.value * x[series, step, channel]
            with k.when(step > 0):
                total.value += grad_level.value * result[series, step - 1, channel]
        grad_decay[series, channel] = total.value


def gradients_shape(grad, x, decay, result):
    batch, _, channels = x.shape
    return x, tk.TensorSpec((batch, channels), x.dtype)


gradients = tk.Operator(
    "moving_average_gradients", shape=gradients_shape, kernel=moving_average_gradients_kernel
)


def moving_average_backward(grad, x, decay, result):
    # Tasks must not write to one element, so each series has its own row of the decay's gradient.
    grad_x, grad_decay = gradients(grad, x, decay, result)
    return grad_x, Ops.sum_reduce(grad_decay, axis=0)


moving_average = tk.Operator(
    "moving_average",
    shape=moving_average_shape,
    kernel=moving_average_kernel,
    backward=moving_average_backward,
    doc="result[:, step] = decay * result[:, step - 1] + (1 - decay) * x[:, step], from 0.",
)
