"""The pretrained models. A criterion is developed on the development set, and only scored on the held-out set."""

import transformers

from benchmarks.real_values import batches

MODEL_SETS = {
    "development": ("distilgpt2", "distilbert", "resnet-50", "dinov2-small"),
    "held-out": ("t5-small", "vit-base"),
}

_TEXT_MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", batches.next_token_batch),
    "distilbert": ("distilbert/distilbert-base-uncased", "AutoModelForMaskedLM", batches.masked_token_batch),
    "t5-small": ("google-t5/t5-small", "AutoModelForSeq2SeqLM", batches.translation_batch),
}
_IMAGE_MODELS = {
    "resnet-50": ("microsoft/resnet-50", {}),
    "dinov2-small": ("facebook/dinov2-small", {}),
    "vit-base": ("google/vit-base-patch16-224", {"interpolate_pos_encoding": True}),  # The images are smaller.
}


def load_model_and_batch(name):
    """Download the model called `name`, and return it with the keyword arguments of one training step."""
    transformers.set_seed(0)
    if name in _IMAGE_MODELS:
        repository, options = _IMAGE_MODELS[name]
        model = transformers.AutoModelForImageClassification.from_pretrained(repository)
        return model, batches.image_batch() | options
    repository, class_name, make_batch = _TEXT_MODELS[name]
    model = getattr(transformers, class_name).from_pretrained(repository)
    return model, make_batch(transformers.AutoTokenizer.from_pretrained(repository))
