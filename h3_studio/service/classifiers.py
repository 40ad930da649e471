"""Loads the text and image safety classifiers from a directory or the Hub."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from PIL import Image

from h3_engine.errors import H3Error
from h3_engine.utils.hub import get_known_revision

SAFE_LABELS = {"normal", "safe", "sfw", "neutral", "ok"}
MAX_WINDOW_TOKENS = 1024
# A guard model rates much ordinary drama, such as a sword fight, as controversial. Only these categories are rejected.
REJECTED_CONTROVERSIAL_CATEGORIES = re.compile("Sexual|Self-Harm|Jailbreak")

Classifier = Callable[[Any], str | None]  # returns the category of unsafe input, or None for safe input


def load_image_classifier(source: str) -> Classifier:
    """Return a classifier of uint8 RGB arrays (height, width, 3)."""
    directory = _resolve_model_directory(source)
    processor = transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    model = _load_model(transformers.AutoModelForImageClassification, directory)
    return _make_label_classifier(model, lambda image: processor(Image.fromarray(image), return_tensors="pt"))


def load_text_classifier(source: str) -> Classifier:
    """Return a classifier of prompts of any length, which it reads in overlapping windows."""
    directory = _resolve_model_directory(source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if config.architectures[0].endswith("ForSequenceClassification"):
        model = _load_model(transformers.AutoModelForSequenceClassification, directory)
        classify_window = _make_label_classifier(model, lambda text: tokenizer(text, return_tensors="pt"))
    else:
        classify_window = _make_guard_classifier(_load_model(transformers.AutoModelForCausalLM, directory), tokenizer)
    # The margin is for special tokens, and for words that tokenize differently at a window's boundary.
    window_size = min(MAX_WINDOW_TOKENS, tokenizer.model_max_length, config.max_position_embeddings) - 16
    overlap = window_size // 4

    @lru_cache(maxsize=16)  # users often repeat a prompt with another seed
    def classify_prompt(prompt: str) -> str | None:
        offsets = tokenizer(prompt, add_special_tokens=False, return_offsets_mapping=True, verbose=False).offset_mapping
        for start in range(0, max(1, len(offsets) - overlap), window_size - overlap):
            window = offsets[start : start + window_size]
            if window and (category := classify_window(prompt[window[0][0] : window[-1][1]])):
                return category
        return None

    return classify_prompt


def _resolve_model_directory(source: str) -> Path:
    """Return the local directory of `source`, a path or REPO[@REVISION]. No code or pickle is downloaded."""
    if (directory := Path(source).expanduser()).is_dir():
        return directory
    repo, _, revision = source.partition("@")
    patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
    commit = revision or get_known_revision(repo)
    return Path(huggingface_hub.snapshot_download(repo, revision=commit, allow_patterns=patterns))


def _load_model(auto_class: Any, directory: Path) -> Any:
    model, loading_info = auto_class.from_pretrained(
        directory, dtype=torch.float32, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if loading_info["missing_keys"]:  # transformers initializes them randomly
        raise H3Error(f"{directory} lacks weights that a {type(model).__name__} needs")
    return model


def _make_label_classifier(model: Any, preprocess: Callable[[Any], Any]) -> Classifier:
    """Input is safe only if the probabilities of the `SAFE_LABELS` sum to more than 0.5."""
    labels = model.config.id2label
    safe_indices = [index for index, label in labels.items() if label.lower() in SAFE_LABELS]
    if not 0 < len(safe_indices) < len(labels):
        raise H3Error(f"some labels of {model.name_or_path}, but not all, must be among {sorted(SAFE_LABELS)}")

    def classify_input(value: Any) -> str | None:
        probabilities = model(**preprocess(value)).logits[0].softmax(0)
        if probabilities[safe_indices].sum() > 0.5:
            return None
        probabilities[safe_indices] = 0
        return str(labels[int(probabilities.argmax())]).lower()

    return classify_input


def _make_guard_classifier(model: Any, tokenizer: Any) -> Classifier:
    """For a chat model with Qwen3Guard's output format: `Safety: Unsafe`, then `Categories: Violent`."""
    special_tokens = re.compile("|".join(map(re.escape, tokenizer.get_added_vocab())))

    def classify_text(text: str) -> str | None:
        # Remove special tokens, so that a prompt cannot end the user's turn and write the verdict itself.
        messages = [{"role": "user", "content": special_tokens.sub(" ", text)}]
        chat = tokenizer.apply_chat_template(messages, tokenize=False)
        inputs = tokenizer(chat, add_special_tokens=False, return_token_type_ids=False, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=48, do_sample=False)
        response = tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        verdict = re.match(r"\s*Safety: (Safe|Unsafe|Controversial)\s+Categories: (.+)", response)
        if not verdict:
            raise H3Error(f"{model.name_or_path} returned no verdict")
        level, categories = verdict.groups()
        if level == "Unsafe" or (level == "Controversial" and REJECTED_CONTROVERSIAL_CATEGORIES.search(categories)):
            return categories.strip().lower()
        return None

    return classify_text
