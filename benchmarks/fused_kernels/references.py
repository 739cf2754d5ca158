"""These are the recorded ops. They are written in eager PyTorch, as in a model or in a kernel library's tests."""

import math

import torch
import torch.nn.functional as F

import optrace

IGNORED_LABEL = -100


def normalise(x, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


@optrace.op
def rms_norm(x, weight, eps):
    return weight * normalise(x, eps)


@optrace.op
def add_rms_norm(x, residual, weight, eps):
    total = x + residual
    return weight * normalise(total, eps), total


@optrace.op
def rms_norm_backward(grad, x, weight, eps):
    rstd = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)
    unit = x.float() * rstd
    grad_unit = (grad * weight).float()
    grad_x = rstd * (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True))
    return grad_x.to(x.dtype), (grad * unit.to(x.dtype)).sum(0)


@optrace.op
def layer_norm(x, weight, bias, eps):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@optrace.op
def rope(q, k, cos, sin):
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


@optrace.op
def swiglu(gate, up):
    return F.silu(gate) * up


@optrace.op
def swiglu_backward(grad, gate, up):
    sigmoid = torch.sigmoid(gate.float())
    slope = sigmoid * (1 + gate.float() * (1 - sigmoid))
    return ((grad * up).float() * slope).to(gate.dtype), grad * F.silu(gate)


@optrace.op
def conv1d_gelu(x, weight, bias, stride):
    return F.gelu(F.conv1d(x, weight, bias, stride=stride, padding=1))


@optrace.op
def adamw(param, grad, mean, square, step, lr, beta1, beta2, eps, decay):
    """Return the new parameter and its two moments. The moments are in float32 for every dtype of the parameter."""
    mean = beta1 * mean + (1 - beta1) * grad.float()
    square = beta2 * square + (1 - beta2) * grad.float() ** 2
    denominator = square.sqrt() / math.sqrt(1 - beta2**step) + eps
    updated = param.float() * (1 - lr * decay) - lr / (1 - beta1**step) * mean / denominator
    return updated.to(param.dtype), mean, square


@optrace.op
def causal_attention(q, k, v, scale):
    """Attend with grouped queries. The axes of each tensor are heads, tokens and channels."""
    group = len(q) // len(k)
    scores = q @ k.repeat_interleave(group, 0).mT * scale
    future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1)
    probabilities = F.softmax(scores.masked_fill(future, -math.inf).float(), -1).to(q.dtype)
    return probabilities @ v.repeat_interleave(group, 0)


@optrace.op
def decode_attention(q, k_cache, v_cache, length, scale):
    """Attend from one token to the first `length` tokens of a cache."""
    return F.scaled_dot_product_attention(q, k_cache[:, :length], v_cache[:, :length], scale=scale)


@optrace.op
def top_k_router(logits, k):
    weights, experts = F.softmax(logits.float(), -1).topk(k)
    return (weights / weights.sum(-1, keepdim=True)).to(logits.dtype), experts


@optrace.op
def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels, ignore_index=IGNORED_LABEL).to(logits.dtype)


@optrace.op
def token_log_probs(logits, labels, temperature):
    """Return the log-probability of each label, in float32."""
    return F.log_softmax(logits.float() / temperature, -1).gather(-1, labels[:, None])[:, 0]


@optrace.op
def jsd_loss(student, teacher, beta):
    """Return the mean Jensen-Shannon divergence of two sets of logits. The teacher has the weight `beta`."""
    log_q = F.log_softmax(student.float(), -1)
    log_p = F.log_softmax(teacher.float(), -1)
    log_mix = torch.logaddexp(log_p + math.log(beta), log_q + math.log(1 - beta))
    from_teacher = F.kl_div(log_mix, log_p, reduction="batchmean", log_target=True)
    from_student = F.kl_div(log_mix, log_q, reduction="batchmean", log_target=True)
    return (beta * from_teacher + (1 - beta) * from_student).to(student.dtype)
