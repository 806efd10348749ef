"""Models of Transformers, timm, torchvision and PEFT, small and with random weights."""

TEXT = {"vocab_size": 999, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4}
WIDE = {**SIZES, "intermediate_size": 96}
DECODER = {**TEXT, **WIDE, "num_key_value_heads": 2}
CONFIGS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "mpnet", "deberta-v2"), TEXT | WIDE),
    **dict.fromkeys(("albert", "electra", "roformer", "ernie", "gpt_neox"), TEXT | WIDE),
    "modernbert": TEXT | WIDE | {"cls_token_id": 1, "sep_token_id": 2},
    **dict.fromkeys(("distilbert", "gpt2", "opt", "bloom", "clip_text_model"), TEXT | SIZES),
    **dict.fromkeys(("llama", "qwen2", "phi3"), DECODER),
    # The cache of a sliding window holds a tensor that has no rows.
    **dict.fromkeys(("mistral", "gemma2"), DECODER | {"head_dim": 16, "use_cache": False}),
    **dict.fromkeys(("qwen3", "mixtral"), DECODER | {"head_dim": 16}),
    "t5": TEXT | SIZES | {"d_ff": 96},
    **dict.fromkeys(("vit", "dinov2", "clip_vision_model", "siglip_vision_model", "beit"), WIDE),
    **dict.fromkeys(("wav2vec2", "hubert"), WIDE),
    "swin": {"depths": [2, 2], "num_heads": [2, 2], "embed_dim": 16},
    "convnext": {"depths": [1, 1, 1, 1], "hidden_sizes": [8, 8, 16, 16]},
    "resnet": {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8},
}


def text():
    import torch

    mask = torch.arange(32) < torch.randint(8, 33, ())
    return {"input_ids": torch.randint(5, 900, (1, 32)), "attention_mask": mask.long()[None]}


def make(name):
    """The model, and a function that makes keyword arguments for it."""
    import torch
    import transformers as hf

    def image(key):
        return lambda: {key: torch.rand(1, 3, 224, 224)}

    family, _, member = name.rpartition(":")
    if family == "timm":
        return __import__("timm").create_model(member), image("x")
    if family == "vision":
        return __import__("torchvision").models.get_model(member), image("x")
    if family == "detection":
        model = __import__("torchvision").models.get_model(member, weights_backbone=None)
        return model, image("images")
    if family == "lora":
        import peft

        return peft.get_peft_model(make(member)[0], peft.LoraConfig(init_lora_weights=False)), text
    if name == "padded encoder":
        layer = torch.nn.TransformerEncoderLayer(128, 4, batch_first=True)
        return torch.nn.TransformerEncoder(layer, 2), lambda: {
            "src": torch.rand(1, 32, 128),
            "src_key_padding_mask": text()["attention_mask"] == 0,
        }
    config = hf.AutoConfig.for_model(member, **CONFIGS[member])
    auto = hf.AutoModelForSequenceClassification if family == "classifier" else hf.AutoModel
    model = hf.T5EncoderModel(config) if name == "t5" else auto.from_config(config)
    sound = lambda: {"input_values": torch.rand(1, 4000)}  # noqa: E731
    samples = {"input_values": sound, "pixel_values": image("pixel_values")}
    return model, samples.get(model.main_input_name, text)
