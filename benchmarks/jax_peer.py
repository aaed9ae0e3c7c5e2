"""Private training in JAX, as an expert would write it for many models.

All of it is under `jit`, `scan` over the steps and `vmap` over the models. DP-SGD on dense and
convolutional networks uses ghost clipping. One backward pass gives each layer's errors. A weight's
norms come from Gram matrices or from its per-record gradients, whichever is cheaper. Those networks
are read from dpaudit's graph of the module.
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


def slope_sums(graph, vector, directions, inputs, labels, smoothing, clip):
    """[K]: one model's clipped two-point slopes, with `vmap` over the 2K points."""

    def losses(point):
        logits, _ = _forward(graph, unflattened(graph, point), inputs, [0.0] * len(graph))
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1)[:, 0]

    offsets = smoothing * jnp.concatenate([directions, -directions])
    ahead, behind = jnp.split(jax.vmap(losses)(vector + offsets), 2)
    return ((ahead - behind) / (2 * smoothing)).clip(-clip, clip).sum(1)


def zeroth_order_trainer(graph, start, inputs, labels, models, steps, mechanism):
    """The same as `trainer`, for Noisy-ZOGD or DPZero."""
    count, is_zogd = mechanism.directions, mechanism.name == "noisy-zogd"

    def step(vector, key, inputs, labels):
        keys = jax.random.split(key, 3)
        directions = jax.random.normal(keys[0], (count, len(vector)))
        if is_zogd:
            directions = jnp.linalg.inv(jnp.linalg.cholesky(directions @ directions.T)) @ directions
        sums = slope_sums(
            graph, vector, directions, inputs, labels, mechanism.smoothing, mechanism.clip
        )
        moves = (sums + jax.random.normal(keys[1], (count,))) / (count * len(inputs))
        vector -= mechanism.learning_rate * moves @ directions
        return vector + 1e-4 * jax.random.normal(keys[2], vector.shape) if is_zogd else vector

    return scanned(step, jnp.asarray(start), (inputs, labels), models, steps)


def scanned(step, start, batch, models, steps):
    """A function that trains `models` models for `steps` steps, each with its own noise."""

    @jax.jit
    def train(stacked, keys, batches):
        def advance(stacked, given):
            return jax.vmap(step, (0, 0, None, None))(stacked, *given), None

        return lax.scan(advance, stacked, (keys, *batches))[0]

    stacked = jax.tree.map(lambda w: jnp.stack([w] * models), start)
    keys = jax.random.split(jax.random.key(0), (steps, models))
    batches = [jnp.stack([jnp.asarray(array)] * steps) for array in batch]
    return lambda: jax.block_until_ready(train(stacked, keys, batches))


def descended(model, sums, key, size):
    keys = dict(zip(model, jax.random.split(key, len(model)), strict=True))
    return {
        k: w - 0.1 / size * (sums[k] + 8.5 * jax.random.normal(keys[k], w.shape))
        for k, w in model.items()
    }


def trainer(graph, start, inputs, labels, models, steps):
    def step(model, key, inputs, labels):
        return descended(model, clipped_sum(graph, model, inputs, labels, 0.5), key, len(inputs))

    return scanned(step, unflattened(graph, start), (inputs, labels), models, steps)


def per_record_step(loss, model, key, inputs, labels):
    gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(model, inputs, labels)
    norms = sum((one.reshape(len(inputs), -1) ** 2).sum(1) for one in gradients.values())
    factors = jnp.minimum(1, 0.5 * lax.rsqrt(norms))
    sums = {name: jnp.tensordot(factors, one, 1) for name, one in gradients.items()}
    return descended(model, sums, key, len(inputs))


def _normed(w, name, x):
    return jax.nn.standardize(x, epsilon=1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def _linear(w, name, x, is_transposed=False):
    weight = w[f"{name}.weight"]
    return x @ (weight if is_transposed else weight.T) + w.get(f"{name}.bias", 0)


def _attended(projected, head_width, is_causal):
    heads = jnp.moveaxis(projected.reshape(len(projected), 3, -1, head_width), 1, 0)
    return jax.nn.dot_product_attention(*heads, is_causal=is_causal).reshape(len(projected), -1)


def transformer_logits(w, tokens, each):
    """dpaudit's built-in transformer, of two blocks, on one record."""
    x = w["embedding.weight"][tokens] + w["positions.weight"]
    for block in ("blocks.0", "blocks.1"):
        projected = _linear(w, f"{block}.attention", _normed(w, f"{block}.first_norm", x))
        x += _linear(w, f"{block}.mix", _attended(projected, 16, each))
        wide = _linear(w, f"{block}.up", _normed(w, f"{block}.second_norm", x))
        x += _linear(w, f"{block}.down", jax.nn.gelu(wide, approximate=False))
    x = _normed(w, "norm", x)
    return _linear(w, "head", x if each else x.mean(0))


def gpt2_logits(w, tokens, each):
    """distilgpt2 with LoRA and a head, on one record. It is spared the dropout."""
    x = w["body.wte.weight"][tokens] + w["body.wpe.weight"][: len(tokens)]
    for block in (f"body.h.{number}" for number in range(6)):
        seen, attention = _normed(w, f"{block}.ln_1", x), f"{block}.attn.c_attn"
        projected = _linear(w, f"{attention}.base_layer", seen, True)
        low = _linear(w, f"{attention}.lora_A.default", seen)
        projected += _linear(w, f"{attention}.lora_B.default", low)
        x += _linear(w, f"{block}.attn.c_proj", _attended(projected, 64, True), True)
        wide = _linear(w, f"{block}.mlp.c_fc", _normed(w, f"{block}.ln_2", x), True)
        x += _linear(w, f"{block}.mlp.c_proj", jax.nn.gelu(wide), True)
    return _linear(w, "head", _normed(w, "body.ln_f", x)[-1])
