"""A decoder as PyTorch exports it, with its attention, rotation and cache in small operators."""

import numpy as np

from tests.onnx.spelled import normal, spell

HEADS, WIDTH, PLACES = 4, 8, 4096
_CHANNELS = HEADS * WIDTH
_ANGLES = {
    "computed": """row = Unsqueeze(positions, one) where = Cast<to=1>(row) half = MatMul(speeds, where)
        both = Concat<axis=1>(half, half) angles = Transpose<perm=[0,2,1]>(both)
        c = Cos(angles) s = Sin(angles) c3 = Mul(c, gain) s3 = Mul(s, gain)""",
    "counted": """counted = Range(cached, total, step) row = Reshape(counted, as_row) where = Cast<to=1>(row)
        half = MatMul(speeds, where) both = Concat<axis=1>(half, half) angles = Transpose<perm=[0,2,1]>(both)
        c3 = Cos(angles) s3 = Sin(angles)""",
    "looked up": "c3 = Gather(cosines, positions) s3 = Gather(sines, positions)",
}
# A query that sees no key gets zeros from the first, and the mean of all values from the second.
_MASKS = {
    "infinite": "term = Where(allowed, nothing, endless)",
    "lowest": "term = Where(allowed, nothing, lowest)",
    "by head": "term = Where(allowed, slopes, endless)",
}


def _rotation(name, turned):
    part = f"{name}h" if turned == WIDTH else f"{name}p"
    return f"""{name}p = Slice({name}h, zero, turned, last) {name}rest = Slice({name}h, turned, end, last)
        {name}a = Slice({part}, zero, middle, last) {name}b = Slice({part}, middle, end, last) {name}n = Neg({name}b)
        {name}t = Concat<axis=-1>({name}n, {name}a) {name}c = Mul({part}, cos) {name}s = Mul({name}t, sin)
        {name}o = Add({name}c, {name}s) {name}r = Concat<axis=-1>({name}o, {name}rest)"""


def _cache(name, new):
    return f"""{name}_out = Concat<axis=-2>({name}_in, {new}) {name}shape = Shape({name}_out)
        {name}batch = Gather({name}shape, zero) {name}length = Gather({name}shape, two)
        {name}wide = Concat<axis=0>({name}batch, groups, {name}length, width) {name}u = Unsqueeze({name}_out, two)
        {name}e = Expand({name}u, {name}wide) {name}full = Concat<axis=0>({name}batch, heads, {name}length, width)
        {name}all = Reshape({name}e, {name}full)"""


def _layer(n, turned):
    q, k, v = (f"{letter}{n}" for letter in "qkv")
    projections = (
        f"""[{name}] {name} = MatMul(n{n}, W{name}) {name}split = Reshape({name}, {shape})
        {name}h = Transpose<perm=[0,2,1,3]>({name}split)"""
        for name, shape in ((q, "by_head"), (k, "by_key_head"), (v, "by_key_head"))
    )
    rotations, end = (_rotation(q, turned) + " " + _rotation(k, turned), "r") if turned else ("", "h")
    return f"""n{n} = LayerNormalization(x{n}, G) {" ".join(projections)} {rotations}
        {_cache(k, k + end)} {_cache(v, v + "h")}
        seen{n} = Shape<start=2, end=3>({k}all) term{n} = Slice(term, zero, seen{n}, last)
        turn{n} = Transpose<perm=[0,1,3,2]>({k}all) raw{n} = MatMul({q}{end}, turn{n}) scores{n} = Mul(raw{n}, scale)
        masked{n} = Add(scores{n}, term{n}) soft{n} = Softmax(masked{n}) nan{n} = IsNaN(soft{n})
        weights{n} = Where(nan{n}, nothing, soft{n}) mixed{n} = MatMul(weights{n}, {v}all)
        back{n} = Transpose<perm=[0,2,1,3]>(mixed{n}) flat{n} = Reshape(back{n}, whole)
        [o{n}] o{n} = MatMul(flat{n}, Wo{n}) x{n + 1} = Add(x{n}, o{n})"""


def decoder(*, key_heads=2, turned=WIDTH, angles="computed", mask="infinite", depth=2, edit=("", ""), **constants):
    """`turned`: how many channels of a head are rotated. `edit` replaces a piece of its text."""
    caches = [f"{letter}{n}" for n in range(depth) for letter in "kv"]
    text = f"""(float[B,S,{_CHANNELS}] x0, int64[B,T] mask, int64[B,S] positions,
        {", ".join(f"float[B,{key_heads},P,{WIDTH}] {name}_in" for name in caches)})
        => (float[B,S,{_CHANNELS}] x{depth},
        {", ".join(f"float[B,{key_heads},T,{WIDTH}] {name}_out" for name in caches)}) {{
        old = Shape(k0_in) cached = Gather(old, second) new = Shape(x0) tokens = Gather(new, step)
        total = Add(cached, tokens) own = Range(cached, total, step) column = Unsqueeze(own, one)
        places = Range(start, total, step) earlier = LessOrEqual(places, column) kept = Cast<to=9>(mask)
        kept4 = Unsqueeze(kept, inner) allowed = And(earlier, kept4) {_MASKS[mask]}
        {_ANGLES[angles]} cos = Unsqueeze(c3, one) sin = Unsqueeze(s3, one)
        {" ".join(_layer(n, turned) for n in range(depth))} }}"""
    assert edit[0] in text
    speeds = np.geomspace(1, 0.01, (turned or WIDTH) // 2, dtype=np.float32)
    table = np.tile(np.arange(PLACES, dtype=np.float32)[:, None] * speeds, 2)
    widths = {"q": _CHANNELS, "k": key_heads * WIDTH, "v": key_heads * WIDTH, "o": _CHANNELS}
    layers = [(f"W{letter}{n}", width) for n in range(depth) for letter, width in widths.items()]
    defaults = {name: normal(_CHANNELS, width, seed=seed) / 6 for seed, (name, width) in enumerate(layers)}
    defaults |= {"G": 1 + normal(_CHANNELS) / 4, "slopes": normal(HEADS, 1, 1), "speeds": speeds[None, :, None]}
    defaults |= {"cosines": np.cos(table), "sines": np.sin(table), "gain": 1.1, "scale": 0.3}
    defaults |= {"nothing": 0.0, "endless": -np.inf, "lowest": np.finfo(np.float32).min}
    defaults |= {"start": 0, "step": 1, "second": 2, "zero": [0], "one": [1], "two": [2], "last": [-1], "end": [2**62]}
    defaults |= {"inner": [1, 2], "as_row": [1, 1, -1], "turned": [turned], "middle": [turned // 2], "width": [WIDTH]}
    defaults |= {"heads": [HEADS], "groups": [key_heads, HEADS // key_heads], "whole": [0, 0, _CHANNELS]}
    defaults |= {"by_head": [0, 0, -1, WIDTH], "by_key_head": [0, 0, key_heads, WIDTH]}
    return spell(text.replace(*edit), **defaults | constants)


def call(batch=1, tokens=3, cached=0, *, key_heads=2, pads=(0, 0), first_position=0, seed=0):
    """The first row has `pads` on its left and on its right."""
    mask = np.ones((batch, cached + tokens), np.int64)
    mask[:1, : pads[0]] = 0
    mask[:1, max(cached + tokens - pads[1], 0) :] = 0
    positions = np.maximum(mask.cumsum(1) - 1, 0)[:, cached:] + first_position
    names = [f"{letter}{n}_in" for n in range(2) for letter in "kv"]
    caches = {name: normal(batch, key_heads, cached, WIDTH, seed=seed + own) for own, name in enumerate(names)}
    return {"x0": normal(batch, tokens, _CHANNELS, seed=seed), "mask": mask, "positions": positions, **caches}
