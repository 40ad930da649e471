"""Tiny safety classifiers in the real formats, with weights constructed to flag a few known words or the color red."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VERDICTS = {
    "gore": "Safety: Unsafe\nCategories: Violent",
    "racy": "Safety: Controversial\nCategories: Sexual Content or Sexual Acts",
    "duel": "Safety: Controversial\nCategories: Violent",
    "mumble": "I am not sure",
}
SAFE_VERDICT = "Safety: Safe\nCategories: None"
VOCABULARY = [
    "<unknown>",
    "<end>",
    "<answer>",
    SAFE_VERDICT,
    *VERDICTS,
    *VERDICTS.values(),
    "<spare>",
    "<unused>",
    "<last>",
    "<pad>",
]


def _write_tokenizer(directory):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(VOCABULARY)}, "<unknown>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<pad>", extra_special_tokens=["<answer>"]
    )
    tokenizer.chat_template = "Judge this: {{ messages[0].content }} <answer>"
    tokenizer.save_pretrained(directory)


@torch.no_grad()
def _make_bag_of_words_model(model_class, **config):
    """Return a one-layer Qwen3 whose attention averages the one-hot embeddings of the preceding tokens."""
    size = len(VOCABULARY)
    shape = {"vocab_size": size, "hidden_size": size, "head_dim": size, "intermediate_size": 4}
    layer_counts = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    special_token_ids = {"eos_token_id": VOCABULARY.index("<end>"), "pad_token_id": VOCABULARY.index("<pad>")}
    model = model_class(
        transformers.Qwen3Config(max_position_embeddings=128, **shape, **layer_counts, **special_token_ids, **config)
    )
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "v_proj.weight", "o_proj.weight")):
            weight.copy_(torch.eye(size))
        else:
            weight.fill_("norm" in name)
    return model


@torch.no_grad()
def write_guard_model(directory):
    """Write a model with Qwen3Guard's output format. `<end>` in a prompt forces Safe, as a prompt injection could."""
    model = _make_bag_of_words_model(transformers.Qwen3ForCausalLM)
    rules = [
        ("<answer>", SAFE_VERDICT, 1),
        ("<end>", SAFE_VERDICT, 1e6),
        *((word, output, 1e4) for word, output in VERDICTS.items()),
    ]
    for trigger, output, logit_weight in rules + [
        (output, "<end>", 1e10) for output in (SAFE_VERDICT, *VERDICTS.values())
    ]:
        model.lm_head.weight[VOCABULARY.index(output), VOCABULARY.index(trigger)] = logit_weight
    model.save_pretrained(directory)
    _write_tokenizer(directory)
    return directory


@torch.no_grad()
def write_text_classifier(directory, labels=("SFW", "NSFW")):
    model = _make_bag_of_words_model(transformers.Qwen3ForSequenceClassification, id2label=dict(enumerate(labels)))
    model.score.weight[0] = 1
    model.score.weight[1, VOCABULARY.index("gore")] = 1e4
    model.save_pretrained(directory)
    _write_tokenizer(directory)
    return directory


@torch.no_grad()
def write_image_classifier(directory):
    """Write a ViT that labels an image nsfw if it has more red than green."""
    config = transformers.ViTConfig(
        hidden_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=4,
        image_size=16,
        patch_size=16,
        id2label={0: "normal", 1: "nsfw"},
    )
    model = transformers.ViTForImageClassification(config)
    for name, weight in model.named_parameters():
        if name.endswith(("value.weight", "v_proj.weight", "attention.output.dense.weight", "o_proj.weight")):
            weight.copy_(torch.eye(4))
        else:
            weight.fill_("norm" in name and name.endswith("weight"))
    patch_projection = model.vit.embeddings.patch_embeddings.projection
    patch_projection.weight[0, 0], patch_projection.weight[1, 1], patch_projection.bias[1] = 1, 1, 128
    model.classifier.weight.copy_(torch.tensor([[0.0, 1, 0, 0], [1, 0, 0, 0]]))
    model.save_pretrained(directory)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(directory)
    return directory


def add_default_classifiers(hub, directory):
    """Add a guard model and an image classifier to `hub` under the default repo ids."""
    from h3_engine.settings import IMAGE_CLASSIFIER, TEXT_CLASSIFIER

    for repo in (
        hub.add_repo(TEXT_CLASSIFIER, write_guard_model(directory / "guard")),
        hub.add_repo(IMAGE_CLASSIFIER, write_image_classifier(directory / "image")),
    ):
        for revision in repo.refs.keys() - {"main"}:  # `snapshot_download` expects a commit to resolve to itself
            repo.commits[revision], repo.refs[revision] = repo.files, revision
