"""The update rules that torch lacks, one tensor at a time in float64, as references."""

import math

import torch


def adam(weights, grads, states, step, lr, weight_decay, adam_w_mode, bias_correction):
    for weight, grad, state in zip(weights, grads, states, strict=True):
        if grad is not None:
            options = (weight_decay, adam_w_mode, bias_correction, True, 1e-8)
            weight -= lr * _adam_direction(weight, grad, state, step, *options)


def _adam_direction(weight, grad, state, step, decay, decoupled, correct, average, eps):
    if not decoupled:
        grad = grad + decay * weight
    mean = state["m"] = 0.9 * state.get("m", 0) + (0.1 if average else 1) * grad
    square = state["v"] = 0.999 * state.get("v", 0) + 0.001 * grad**2
    if correct:
        mean, square = mean / (1 - 0.9**step), square / (1 - 0.999**step)
    return mean / (square.sqrt() + eps) + (decay * weight if decoupled else 0)


def lamb(
    weights,
    grads,
    states,
    step,
    lr,
    weight_decay=0.01,
    adam_w_mode=True,
    bias_correction=True,
    grad_averaging=True,
    max_grad_norm=1.0,
    use_nvlamb=False,
):
    total = math.sqrt(sum(grad.square().sum() for grad in grads))
    options = (weight_decay, adam_w_mode, bias_correction, grad_averaging, 1e-6)
    for weight, grad, state in zip(weights, grads, states, strict=True):
        clipped = grad / max(1, total / max_grad_norm)
        update = _adam_direction(weight, clipped, state, step, *options)
        adapts = (weight_decay or use_nvlamb) and weight.norm() and update.norm()
        weight -= lr * (weight.norm() / update.norm() if adapts else 1) * update


def novograd(
    weights,
    grads,
    states,
    step,
    lr,
    weight_decay=0.0,
    bias_correction=True,
    reg_inside_moment=False,
    grad_averaging=True,
    norm_type=2,
    init_zero=False,
):
    power = 2 if norm_type == 2 else 1
    first, second = (1 - 0.9**step, 1 - 0.999**step) if bias_correction else (1, 1)
    for weight, grad, state in zip(weights, grads, states, strict=True):
        size = grad.square().sum() if norm_type == 2 else grad.abs().max()
        state["v"] = 0.999 * state.get("v", 0 if init_zero else size) + 0.001 * size
        denominator = state["v"] ** (1 / power) / math.sqrt(second) + 1e-8
        if reg_inside_moment:
            grad = grad / denominator + weight_decay * weight
        state["m"] = 0.9 * state.get("m", 0) + (0.1 if grad_averaging else 1) * grad
        update = state["m"] / first
        if not reg_inside_moment:
            update = update / denominator + weight_decay * weight
        weight -= lr * update


def sgd(weights, grads, states, step, lr, momentum, weight_decay, wd_after_momentum):
    assert wd_after_momentum, "otherwise torch is the reference"
    for weight, grad, state in zip(weights, grads, states, strict=True):
        state["m"] = momentum * state.get("m", 0) + grad
        weight -= lr * (state["m"] + weight_decay * weight)


def adagrad(weights, grads, states, step, lr, weight_decay, adagrad_w_mode):
    assert adagrad_w_mode, "otherwise torch is the reference"
    for weight, grad, state in zip(weights, grads, states, strict=True):
        state["h"] = state.get("h", 0) + grad**2
        weight -= lr * (grad / (torch.sqrt(state["h"]) + 1e-10) + weight_decay * weight)
