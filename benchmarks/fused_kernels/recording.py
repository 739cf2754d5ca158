"""This module takes tensors from a training step of two pretrained models, and records the ops on them."""

import math

import torch
import transformers

import optrace

from . import references as ops

LLAMA = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
EPS = 1e-5
LR, BETAS, ADAM_EPS, DECAY = 1e-4, (0.9, 0.999), 1e-8, 0.1
LOSS_SCALE = 256  # Training in float16 scales the loss, so that small gradients do not become zero.
EARLIER_TEXT = "The baker opens her shop at six, and by noon most of the bread has been sold to people from the town."
TEXT = (
    "The river rises in the hills north of the city and flows for about ninety miles before it reaches the sea. "
    "In spring, melting snow often floods the low fields, so the farmers plant their wheat on higher ground. "
    "A stone bridge, built in 1846, still carries the main road across it, although heavy trucks must go around."
)


def observe_step(model, **inputs):
    """Run a forward and a backward pass. Return the logits, and each leaf module's input and output by its name."""
    module_inputs, module_outputs = {}, {}
    names = {module: name for name, module in model.named_modules() if not list(module.children())}

    def remember(module, args, output):
        module_inputs[names[module]] = args[0] if args else None
        module_outputs[names[module]] = output
        if torch.is_tensor(output) and output.requires_grad:
            output.retain_grad()

    hooks = [module.register_forward_hook(remember) for module in names]
    result = model(**inputs)
    result.loss.backward()
    for hook in hooks:
        hook.remove()
    return result.logits[0], module_inputs, module_outputs


def split_heads(x):
    return x[0].unflatten(-1, (-1, 64)).transpose(0, 1)


def loss_calls(logits, labels):
    """Yield the calls that score a few rows of logits. The first three rows stand for a prompt, which has no loss."""
    masked = labels.clone()
    masked[:3] = ops.IGNORED_LABEL
    yield ops.cross_entropy, (logits, masked)
    yield ops.token_log_probs, (logits, labels, 0.7)


def llama_calls():
    """Yield each op with its arguments. One earlier update gives AdamW its moments, and the teacher its lag."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(LLAMA)
    model = transformers.AutoModelForCausalLM.from_pretrained(LLAMA, dtype=torch.float32)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    teacher = model(tokens).logits[0].detach()
    optimiser = torch.optim.AdamW(model.parameters(), LR, BETAS, ADAM_EPS, DECAY)
    earlier = tokenizer(EARLIER_TEXT, return_tensors="pt").input_ids
    model(earlier, labels=earlier).loss.backward()
    optimiser.step()
    optimiser.zero_grad()

    logits, inputs, outputs = observe_step(model, input_ids=tokens, labels=tokens)
    cos, sin = outputs["model.rotary_emb"]
    for depth in (0, 14, 28):
        layer, name = model.model.layers[depth], f"model.layers.{depth}."
        x, weight = inputs[name + "input_layernorm"][0], layer.input_layernorm.weight
        yield ops.rms_norm, (x, weight, EPS)
        # The last token predicts nothing, so its gradient is zero. Such a row would hide a fault at the end.
        yield ops.rms_norm_backward, (outputs[name + "input_layernorm"].grad[0, :-1] * LOSS_SCALE, x[:-1], weight, EPS)
        yield ops.add_rms_norm, (outputs[name + "self_attn.o_proj"][0], x, layer.post_attention_layernorm.weight, EPS)

        q, k, v = (split_heads(outputs[f"{name}self_attn.{part}_proj"]) for part in "qkv")
        yield ops.rope, (q, k, cos[0], sin[0])
        q, k = ops.rope(q, k, cos[0], sin[0])
        yield ops.causal_attention, (q, k, v, 0.125)
        if depth == 14:
            yield ops.decode_attention, (q[::3, 56:57], k, v, 57, 0.125)

        gate, up = outputs[name + "mlp.gate_proj"][0], outputs[name + "mlp.up_proj"][0]
        grad = outputs[name + "mlp.down_proj"].grad[0] @ layer.mlp.down_proj.weight * LOSS_SCALE
        yield ops.swiglu, (gate[:32], up[:32])
        yield ops.swiglu_backward, (grad[:32], gate[:32], up[:32])
        # The model has no experts, so 60 channels of its gate stand for a router's logits.
        yield ops.top_k_router, (gate[:, :60], 4)

        param = layer.self_attn.v_proj.weight
        moments = optimiser.state[param]["exp_avg"][:48], optimiser.state[param]["exp_avg_sq"][:48]
        yield ops.adamw, (param[:48], param.grad[:48], *moments, 2, LR, *BETAS, ADAM_EPS, DECAY)

    early_logits = model.lm_head(model.model.norm(inputs["model.layers.28.input_layernorm"][0]))
    for student, start in ((logits, 40), (early_logits, 10)):
        yield from loss_calls(student[start : start + 12], tokens[0, start + 1 : start + 13])
        yield ops.jsd_loss, (student[start : start + 6], teacher[start : start + 6], 0.3)


def synthesise_sound():
    """Return 30 seconds at 16 kHz of a hum with a changing pitch and loudness, over a little noise."""
    time = torch.arange(30 * 16000, dtype=torch.float64) / 16000
    pitch = 140 + 40 * torch.sin(2.3 * time)
    phase = 2 * math.pi * pitch.cumsum(0) / 16000
    voice = sum(torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 16))
    return (0.2 * voice * torch.sin(7 * time) ** 2 + 0.003 * torch.randn_like(time)).numpy()


def whisper_calls():
    processor = transformers.WhisperProcessor.from_pretrained(WHISPER)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=torch.float32)
    features = processor(synthesise_sound(), sampling_rate=16000, return_tensors="pt").input_features
    labels = processor.tokenizer(TEXT, return_tensors="pt").input_ids[:, 1:]
    logits, inputs, outputs = observe_step(model, input_features=features, labels=labels)
    for name in ("model.encoder.conv1", "model.encoder.conv2"):
        conv = model.get_submodule(name)
        yield ops.conv1d_gelu, (inputs[name][0, :, :100], conv.weight[:96], conv.bias[:96], conv.stride[0])
    for name in ("encoder.layers.0.final_layer_norm", "encoder.layer_norm", "decoder.layers.2.self_attn_layer_norm"):
        norm = model.model.get_submodule(name)
        yield ops.layer_norm, (inputs["model." + name][0, :64], norm.weight, norm.bias, EPS)
    for depth in (0, 3):
        q, k, v = (split_heads(outputs[f"model.decoder.layers.{depth}.encoder_attn.{part}_proj"]) for part in "qkv")
        yield ops.decode_attention, (q[:3, 20:21], k[:3], v[:3], 1403, 0.125)
    yield from loss_calls(logits[20:32], labels[0, 20:32])


def cast_arguments(op, args, dtype):
    """Return copies of the arguments in `dtype` that need no gradient. AdamW's moments stay in float32."""
    copies = []
    for position, value in enumerate(args):
        if torch.is_tensor(value):
            value = value.detach().clone()
            is_moment = op is ops.adamw and position in (2, 3)
            if value.is_floating_point() and not is_moment:
                value = value.to(dtype)
        copies.append(value)
    return copies


def record(cache):
    """Record every call in every dtype, unless the folder `cache` already has a complete recording."""
    marker = cache / "complete"
    if marker.exists():
        return
    torch.manual_seed(0)
    calls = [*llama_calls(), *whisper_calls()]
    with optrace.capture(2, dir=cache):
        for op, args in calls:
            for dtype in DTYPES:
                op(*cast_arguments(op, args, dtype))
    marker.touch()
