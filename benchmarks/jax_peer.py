"""DP-SGD in JAX as an expert would write it for many models: the fastest peer that we know.

It uses ghost clipping, under `jit`, `scan` over the steps and `vmap` over the models. One backward
pass gives each layer's errors. A weight's norms come from Gram matrices or from its per-record
gradients, whichever is cheaper. The architecture is read from dpaudit's graph of the module.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax


def _is_linear(node, before):
    return node.kind == "convolution" and not node.sides and node.window.kernel == before.sides


def unflattened(graph, vector):
    """The flat parameters of one model, as a dict of arrays by where each starts."""
    shapes = {}
    for node in graph:
        if node.kind == "convolution":
            before = graph[node.inputs[0]]
            shapes[node.weight] = (node.channels, before.channels, *node.window.kernel)
        elif node.kind == "norm":
            shapes[node.weight] = (node.channels,)
        if node.bias is not None:
            shapes[node.bias] = (node.channels,)
    return {
        start: jnp.asarray(vector[start : start + math.prod(shape)]).reshape(shape)
        for start, shape in shapes.items()
    }


def _forward(graph, model, inputs, probes):
    """The logits, and what each weight multiplied. Channels come last.

    `probes` are zeros added to each weight's output, so that their gradients are the errors.
    """
    values = [jnp.moveaxis(inputs.reshape(-1, graph[0].channels, *graph[0].sides), 1, -1)]
    seen = {}
    for index, node in list(enumerate(graph))[1:]:
        x = values[node.inputs[0]]
        if _is_linear(node, graph[node.inputs[0]]):
            seen[index] = jnp.moveaxis(x, -1, 1).reshape(len(x), -1)
            y = seen[index] @ model[node.weight].reshape(node.channels, -1).T
        elif node.kind == "convolution":
            # Under vmap, lax.conv becomes a grouped convolution, which is far slower on a CPU.
            seen[index] = _windows(x, node).reshape(len(x), *node.sides, -1)
            y = seen[index] @ jnp.moveaxis(model[node.weight], 1, -1).reshape(node.channels, -1).T
        elif node.kind == "norm":
            groups = x.reshape(len(x), -1, node.groups, node.channels // node.groups)
            groups = jax.nn.standardize(groups, (1, 3), epsilon=node.epsilon)
            seen[index] = groups.reshape(x.shape)
            y = seen[index] * model[node.weight]
        elif node.kind == "sum":
            y = sum(values[place] for place in node.inputs)
        elif node.kind == "mean":
            y = x.mean((1, 2), keepdims=True)
        else:
            sizes = (1, *node.window.kernel, 1), (1, *node.window.stride, 1)
            pads = [(0, 0), *node.window.padding, (0, 0)]
            y = lax.reduce_window(x, -jnp.inf, lax.max, *sizes, pads)
        if node.weight is not None:
            y = y + probes[index] + (0 if node.bias is None else model[node.bias])
        values.append(jax.nn.relu(y) if node.activation else y)
    return values[-1], seen


def _windows(x, node):
    """[records, positions, taps, channels]: im2col. The index -1 reads a row of zeros."""
    rows = jnp.pad(x.reshape(len(x), -1, x.shape[3]), [(0, 0), (0, 1), (0, 0)])
    return rows[:, node.window.sources(x.shape[1:3])]


def clipped_sum(graph, model, inputs, labels, clip):
    """One model's sum of clipped gradients, in the form of `model`."""
    size = len(inputs)

    def loss(probes):
        logits, seen = _forward(graph, model, inputs, probes)
        chosen = jax.nn.one_hot(labels, logits.shape[1])
        return -(jax.nn.log_softmax(logits) * chosen).sum(), seen

    weighted = {i: node for i, node in enumerate(graph) if node.weight is not None}
    probes = {i: jnp.zeros((size, *n.sides, n.channels)) for i, n in weighted.items()}
    errors, seen = jax.grad(loss, has_aux=True)(probes)
    whole, factored, norms = {}, {}, 0
    for index, node in weighted.items():
        error, x = errors[index].reshape(size, -1, node.channels), seen[index]
        if node.bias is not None:
            whole[node.bias] = error.sum(1)
        if node.kind == "norm":
            whole[node.weight] = (error * x.reshape(error.shape)).sum(1)
        elif x.ndim == 2:
            norms += (error**2).sum((1, 2)) * (x**2).sum(1)
            factored[node.weight] = error, x[:, None]
        else:
            x = x.reshape(size, error.shape[1], -1)
            if 2 * error.shape[1] ** 2 < node.channels * x.shape[2]:
                norms += ((error @ error.mT) * (x @ x.mT)).sum((1, 2))
                factored[node.weight] = error, x
            else:
                whole[node.weight] = error.mT @ x
    norms += sum((gradient.reshape(size, -1) ** 2).sum(1) for gradient in whole.values())
    factors = jnp.minimum(1, clip * lax.rsqrt(norms))
    sums = {start: jnp.tensordot(factors, gradient, 1) for start, gradient in whole.items()}
    for start, (error, x) in factored.items():
        sums[start] = jnp.einsum("bpo,bpi->oi", error * factors[:, None, None], x)
    for node in weighted.values():
        if node.kind == "convolution" and node.sides:  # Its taps came before its channels.
            sums[node.weight] = (
                sums[node.weight].reshape(node.channels, -1, model[node.weight].shape[1]).mT
            )
    return {start: total.reshape(model[start].shape) for start, total in sums.items()}


def trainer(graph, start, inputs, labels, models, steps):
    """A function that trains `models` models for `steps` steps, each with its own noise."""

    def step(model, key, inputs, labels):
        sums = clipped_sum(graph, model, inputs, labels, 0.5)
        keys = dict(zip(model, jax.random.split(key, len(model)), strict=True))
        return {
            k: w - 0.1 / len(inputs) * (sums[k] + 8.5 * jax.random.normal(keys[k], w.shape))
            for k, w in model.items()
        }

    @jax.jit
    def train(stacked, keys, batches):
        def advance(stacked, given):
            return jax.vmap(step, (0, 0, None, None))(stacked, *given), None

        return lax.scan(advance, stacked, (keys, *batches))[0]

    stacked = jax.tree.map(lambda w: jnp.stack([w] * models), unflattened(graph, start))
    keys = jax.random.split(jax.random.key(0), (steps, models))
    batches = [jnp.stack([jnp.asarray(array)] * steps) for array in (inputs, labels)]
    return lambda: jax.block_until_ready(train(stacked, keys, batches))
