"""Two operators written outside tensorkit. Each runs on the CPU and on CUDA from the same code."""

import tensorkit as tk
from tensorkit import Ops

BLOCK = 64  # Channels in one task.


def snake_slopes(x, frequency, result):
    wave = Ops.sin(2 * frequency * x)
    return 1 + wave, (x * wave - Ops.sqr(Ops.sin(frequency * x)) / frequency) / frequency


@tk.scalar_op(derivative=snake_slopes)
def snake(x, frequency):
    """A periodic activation, for a frequency other than 0. Like any scalar op, it fuses."""
    return x + Ops.sqr(Ops.sin(frequency * x)) / frequency


def moving_average_shape(x, decay):
    if x.shape.rank != 3:
        raise ValueError(
            f"moving_average: x must be (batch, steps, channels), not {tuple(x.shape)}"
        )
    if decay.shape != x.shape[2:]:
        raise ValueError(
            f"moving_average: x of shape {tuple(x.shape)} needs one decay for each channel, "
            f"not shape {tuple(decay.shape)}"
        )
    if x.dtype != decay.dtype or "float" not in x.dtype_name:
        raise TypeError(
            f"moving_average: x and decay need one float dtype, not {x.dtype} and {decay.dtype}"
        )
    return x


def each_channel(k, x):
    """Gives each (series, channel) to one lane. Channels lie side by side, so loads are vectors."""
    batch, _, channels = x.shape
    for series, block in k.tasks(batch, (channels + BLOCK - 1) // BLOCK):
        for channel in k.lanes(block * BLOCK, Ops.min((block + 1) * BLOCK, channels)):
            yield series, channel


@tk.kernel
def moving_average_kernel(k, x, decay, out):
    for series, channel in each_channel(k, x):
        kept = decay[channel]
        level = k.variable(0, x.dtype)
        for step in k.range(x.shape[1]):
            level.value = kept * level.value + (1 - kept) * x[series, step, channel]
            out[series, step, channel] = level.value


@tk.kernel
def moving_average_gradients_kernel(k, grad, x, decay, result, grad_x, grad_decay):
    steps = x.shape[1]
    for series, channel in each_channel(k, x):
        kept = decay[channel]
        grad_level, total = k.variable(0, x.dtype), k.variable(0, x.dtype)
        for done in k.range(steps):
            step = steps - 1 - done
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


# result[:, step] = decay * result[:, step - 1] + (1 - decay) * x[:, step], starting from 0.
moving_average = tk.Operator(
    "moving_average",
    shape=moving_average_shape,
    kernel=moving_average_kernel,
    backward=moving_average_backward,
)
