"""Folders with tiny decoders whose ports are named as Optimum names them, and loops that run them by hand."""

import json

import numpy as np
import onnx

from tests.onnx.outcome import session, weight
from tests.onnx.spelled import normal, spell

WIDTH, WORDS = 64, 96
START, END = 1, 2
TABLE = normal(WORDS, WIDTH)


def _attend(query, key, value, result, mask=""):
    masked = f"{result}_m = Add({result}_s, {mask})" if mask else f"{result}_m = Identity({result}_s)"
    return f"""{result}_t = Transpose<perm=[0,1,3,2]>({key}) {result}_s = MatMul({query}, {result}_t) {masked}
        {result}_p = Softmax<axis=-1>({result}_m) {result} = MatMul({result}_p, {value})"""


def _heads(source, weights, result):
    return f"{result}_3 = MatMul({source}, {weights}) {result} = Unsqueeze({result}_3, one)"


def decoder(*, has_past, crosses):
    """One layer with one head."""
    part = "decoder." if crosses else ""
    names = {f"{end}_{each}": f"{word}.0.{part}{each}" for end, word in _ENDS for each in ("key", "value")}
    names |= {f"{end}_x{each}": f"{word}.0.encoder.{each}" for end, word in _ENDS for each in ("key", "value")}
    cache = f"float[b,1,{{}},{WIDTH}]"
    inputs, outputs = ["int64[b,s] input_ids"], [f"float[b,s,{WORDS}] logits"]
    outputs += [f"{cache.format('t')} now_{each}" for each in ("key", "value")]
    text = f"x = Gather(table, input_ids) {_heads('x', 'Q', 'q')}"
    for each in ("key", "value"):
        inputs += [f"{cache.format('p')} old_{each}"] * has_past
        joined = f"Concat<axis=2>(old_{each}, {each})" if has_past else f"Identity({each})"
        text += f" {_heads('x', each.upper(), each)} now_{each} = {joined}"
    text += f""" new = Shape<start=1>(input_ids) all = Shape<start=2, end=3>(now_key) size = Concat<axis=0>(new, all)
        seen = Sub(all, new) above = Add(seen, one) first = Squeeze(above) low = Expand(sentinel, size)
        mask = Trilu(low, first) {_attend("q", "now_key", "now_value", "a", "mask")}
        a3 = Squeeze(a, one) h = Add(x, a3)"""
    if crosses:
        inputs += [] if has_past else [f"float[b,e,{WIDTH}] encoder_hidden_states"]
        for each in ("xkey", "xvalue"):
            (inputs if has_past else outputs).append(f"{cache.format('e')} {'old' if has_past else 'now'}_{each}")
            text += "" if has_past else f" {_heads('encoder_hidden_states', each.upper(), f'now_{each}')}"
        end = "old" if has_past else "now"
        text += f" {_heads('h', 'XQ', 'xq')} {_attend('xq', f'{end}_xkey', f'{end}_xvalue', 'c')} c3 = Squeeze(c, one)"
    text += " y = Add(h, c3)" if crosses else " y = Identity(h)"
    text += " n = LayerNormalization(y, gain) logits = MatMul(n, HEAD)"
    layers = {
        name: weight(WIDTH, WIDTH, seed=n) for n, name in enumerate(("Q", "KEY", "VALUE", "XQ", "XKEY", "XVALUE"))
    }
    layers |= {"Q": layers["Q"] / 8, "XQ": layers["XQ"] / 4, "HEAD": 3 * weight(WIDTH, WORDS)}
    used = {name: values for name, values in layers.items() if f", {name})" in text}
    graph = f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {text} }}"
    model = spell(graph, table=TABLE, one=[1], sentinel=-1e9, gain=np.ones(WIDTH, np.float32), **used)
    for port in (*model.graph.input, *model.graph.output):
        port.name = names.get(port.name, port.name)
    for node in model.graph.node:
        node.input[:], node.output[:] = ([names.get(name, name) for name in side] for side in (node.input, node.output))
    return model


_ENDS = (("old", "past_key_values"), ("now", "present"))


def encoder():
    text = f"""(int64[b,e] input_ids) => (float[b,e,{WIDTH}] last_hidden_state) {{
        x = Gather(table, input_ids) y = MatMul(x, W) last_hidden_state = LayerNormalization(y, gain) }}"""
    return spell(text, table=TABLE, W=weight(WIDTH, WIDTH, seed=9), gain=np.full(WIDTH, 2, np.float32))


def save(folder, graphs, **config):
    for name, model in graphs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, folder / name)
    vocabulary = {f"w{number}": number for number in range(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def save_causal(folder, name="model.onnx", **config):
    return save(folder, {name: decoder(has_past=True, crosses=False)}, **config)


def save_translator(folder):
    graphs = {
        "encoder_model.onnx": encoder(),
        "decoder_model.onnx": decoder(has_past=False, crosses=True),
        "decoder_with_past_model.onnx": decoder(has_past=True, crosses=True),
    }
    config = {"decoder_start_token_id": START, "eos_token_id": END, "max_target_positions": 12}
    return save(folder, graphs, is_encoder_decoder=True, **config)


def sentences(count, words=9, seed=0):
    rows = np.random.default_rng(seed).integers(3, WORDS, (count, words))
    return [" ".join(f"w{number}" for number in row) for row in rows]


def ids_of(text):
    return np.array([[int(word[1:]) for word in text.split()]])


def named(run, feeds):
    outputs = run.run(None, {port.name: feeds[port.name] for port in run.get_inputs()})
    return dict(zip((port.name for port in run.get_outputs()), outputs, strict=True))


def translations(folder, texts):
    encode, begin, step = (
        session(folder / f"{name}_model.onnx") for name in ("encoder", "decoder", "decoder_with_past")
    )
    for text in texts:
        feeds = {"encoder_hidden_states": encode.run(None, {"input_ids": ids_of(text)})[0]}
        tokens = [START]
        while tokens[-1] != END and len(tokens) < 12:
            outputs = named(step if len(tokens) > 1 else begin, {**feeds, "input_ids": np.array([tokens[-1:]])})
            feeds |= {name.replace("present", "past_key_values"): values for name, values in outputs.items()}
            tokens.append(int(outputs["logits"][0, -1].argmax()))
        yield tokens[1:]
