"""The training batches: English text, and synthetic images with the statistics of photographs."""

import torch

BATCH_SIZE = 2
# These sizes are small, so that judging is quick, and are no multiple of a tile, so that a kernel has a tail to handle.
TOKEN_COUNT = 27
IMAGE_SIZE = 70
IGNORED_LABEL = -100

ENGLISH = [
    "It was the best of times, it was the worst of times, it was the age of wisdom, it was the age of foolishness, it "
    "was the epoch of belief, it was the epoch of incredulity.",
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do.",
]
GERMAN = [
    "Es war die beste Zeit, es war die schlimmste Zeit, es war das Zeitalter der Weisheit, es war das Zeitalter der "
    "Torheit.",
    "Alice fing an sich zu langweilen; sie saß schon lange bei ihrer Schwester am Ufer.",
]


def _tokenize(tokenizer, texts):
    return tokenizer(texts, max_length=TOKEN_COUNT, padding="max_length", truncation=True, return_tensors="pt")


def next_token_batch(tokenizer):
    """Return a batch for a decoder. The texts are packed together, so there is no padding."""
    stream = tokenizer(" ".join(ENGLISH), return_tensors="pt").input_ids[0]
    token_ids = stream[: BATCH_SIZE * TOKEN_COUNT].reshape(BATCH_SIZE, TOKEN_COUNT)
    return {"input_ids": token_ids, "labels": token_ids}


def masked_token_batch(tokenizer):
    """Return a padded batch for an encoder, which must guess every fifth token."""
    tokens = _tokenize(tokenizer, ENGLISH)
    is_hidden = (torch.arange(TOKEN_COUNT) % 5 == 2) & tokens.attention_mask.bool()
    return {
        "input_ids": tokens.input_ids.masked_fill(is_hidden, tokenizer.mask_token_id),
        "attention_mask": tokens.attention_mask,
        "labels": tokens.input_ids.masked_fill(~is_hidden, IGNORED_LABEL),
    }


def translation_batch(tokenizer):
    """Return a padded batch for an encoder-decoder."""
    source = _tokenize(tokenizer, [f"translate English to German: {text}" for text in ENGLISH])
    target = _tokenize(tokenizer, GERMAN)
    labels = target.input_ids.masked_fill(target.attention_mask == 0, IGNORED_LABEL)
    return {"input_ids": source.input_ids, "attention_mask": source.attention_mask, "labels": labels}


def image_batch():
    """Return a batch for an image classifier, normalised as for ImageNet."""
    images = torch.stack([_draw_image() for _ in range(BATCH_SIZE)])
    return {"pixel_values": (images - 0.45) / 0.225, "labels": torch.arange(BATCH_SIZE)}


def _draw_image():
    """Return an 8-bit image of overlapping discs of many sizes: the "dead leaves" model of natural images."""
    rows, columns = torch.meshgrid(torch.arange(IMAGE_SIZE), torch.arange(IMAGE_SIZE), indexing="ij")
    image = torch.rand(3, 1, 1).repeat(1, IMAGE_SIZE, IMAGE_SIZE)
    for disc_number in range(1, 60):
        centre_row, centre_column = IMAGE_SIZE * torch.rand(2)
        radius = 0.5 * IMAGE_SIZE / disc_number**0.6
        distance = torch.hypot(rows - centre_row, columns - centre_column) / radius
        colour = 0.7 * torch.rand(1) + 0.3 * torch.rand(3, 1, 1)
        shading = 1 - 0.3 * distance**2
        image = torch.where(distance < 1, colour * shading, image)
    noisy_image = image + 0.01 * torch.randn_like(image)
    return (255 * noisy_image.clamp(0, 1)).round() / 255
