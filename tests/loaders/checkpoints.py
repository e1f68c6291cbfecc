"""Tiny checkpoints with random weights, each with the tokenizer or processor that its kind has."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = "the a cat dog bird sees likes finds small large red green house garden river and near under runs sleeps"
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message['role'] }}\n{{ message['content'] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
WIDTH = 128


def sentences(count: int, seed: int = 0) -> list[str]:
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS.split(), rng.integers(4, 14))) + "." for _ in range(count)]


def _byte_pairs(special: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(sentences(200), trainer)
    return tokenizer


def _saved(kind: type, config: transformers.PretrainedConfig, folder: Path) -> Path:
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    return folder


def bert(folder: Path, kind: type = transformers.BertModel) -> Path:
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS.split()]
    folder.mkdir(parents=True)
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    transformers.BertTokenizerFast(str(folder / "vocab.txt"), model_max_length=64).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=64,
    )
    return _saved(kind, config, folder)


def sentence_encoder(folder: Path) -> Path:
    """With a Dense module, whose weights are in no graph."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    words = modules.Transformer(str(bert(folder.with_name(f"{folder.name}-bert"))))
    steps = [words, modules.Pooling(WIDTH), modules.Dense(WIDTH, 32), modules.Normalize()]
    SentenceTransformer(modules=steps, device="cpu").save(str(folder), create_model_card=False)
    return folder


def _causal_tokenizer(folder: Path) -> int:
    ends = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>", "pad_token": "<pad>"}
    tokenizer = transformers.GPT2TokenizerFast(tokenizer_object=_byte_pairs(["<pad>", "<s>", "</s>"]), **ends)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return len(tokenizer)


def llama(folder: Path) -> Path:
    config = transformers.LlamaConfig(
        vocab_size=_causal_tokenizer(folder),
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=True,
        initializer_range=0.1,
        pad_token_id=0,
    )
    return _saved(transformers.LlamaForCausalLM, config, folder)


def gpt2(folder: Path) -> Path:
    """A causal model that GenAI's builder does not know."""
    sizes = {"n_embd": WIDTH, "n_layer": 1, "n_head": 4, "n_positions": 256}
    config = transformers.GPT2Config(vocab_size=_causal_tokenizer(folder), bos_token_id=1, eos_token_id=2, **sizes)
    return _saved(transformers.GPT2LMHeadModel, config, folder)


def t5(folder: Path, head_size: int = 32) -> Path:
    pieces = _byte_pairs(["<pad>", "</s>"])
    pieces.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pieces, pad_token="<pad>", eos_token="</s>", model_input_names=["input_ids", "attention_mask"]
    )
    tokenizer.save_pretrained(folder)
    sizes = {"d_model": WIDTH, "d_ff": 2 * WIDTH, "d_kv": head_size, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes)
    return _saved(transformers.T5ForConditionalGeneration, config, folder)


def whisper(folder: Path) -> Path:
    pieces = _byte_pairs([])
    pieces.add_special_tokens(["<|endoftext|>"])
    marks = ["startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "nospeech", "notimestamps"]
    specials = [f"<|{mark}|>" for mark in marks]
    pieces.add_special_tokens(specials)
    tokenizer = transformers.WhisperTokenizerFast(tokenizer_object=pieces, additional_special_tokens=specials)
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    ids = {mark: tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for mark in [*marks, "endoftext"]}
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), ids["endoftext"])
    tokens["decoder_start_token_id"] = ids["startoftranscript"]
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 2 * WIDTH}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=WIDTH,
        max_target_positions=32,
        init_std=0.1,
        begin_suppress_tokens=None,
        **{f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()},
        **tokens,
    )
    _saved(transformers.WhisperForConditionalGeneration, config, folder)
    generation = tokens | {
        "max_length": 32,
        "is_multilingual": True,
        "lang_to_id": {f"<|{language}|>": ids[language] for language in ("en", "de")},
        "task_to_id": {task: ids[task] for task in ("translate", "transcribe")},
        "no_timestamps_token_id": ids["notimestamps"],
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
