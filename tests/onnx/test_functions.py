"""Local functions are written out."""

from tests.onnx.outcome import quantized, samples, weight
from tests.onnx.spelled import operators, prepared, spell

HEAD = '<domain: "local", opset_import: ["": 17, "local": 1]>'
PORTS = "(float[N,8] x) => (float[N,8] y)"


def test_attributes_defaults_and_omitted_inputs_reach_nested_calls():
    text = f"""{PORTS} {{ a = local.outer<slope=0.5>(x, low) b = local.outer(a) y = local.inner(b) }}
        {HEAD} outer <slope> (i, least) => (o) {{ c = Clip(i, least) o = local.inner<alpha: float = @slope>(c) }}
        {HEAD} inner <alpha: float = 0.25> (i) => (o) {{ o = Elu<alpha: float = @alpha>(i) }}"""
    result = prepared(spell(text, low=-0.5))
    assert [node.attributes.get_float("alpha") for node in result.graph if node.op_type == "Elu"] == [0.5, 0.25, 0.25]
    assert not result.functions and "local" not in result.opset_imports


def test_calls_in_bodies_and_bodies_in_functions():
    choice = """If<then_branch = a () => (float[N,8] p) { p = local.g(i) },
        else_branch = b () => (float[N,8] q) { q = Neg(i) }>(c)"""
    text = f"""{PORTS} {{ a = local.f(x) y = local.f(a) }}
        {HEAD} f (i) => (o) {{ s = ReduceSum<keepdims=0>(i) c = Cast<to=9>(s) o = {choice} }}
        {HEAD} g (i) => (o) {{ o = Sin(i) }}"""
    assert operators(prepared(spell(text))).count("Sin") == 2


def test_nodes_are_numbered_in_the_order_of_the_calls():
    text = f"""{PORTS} {{ a = local.f(x) b = local.f(a) y = local.f(b) }}
        {HEAD} f (i) => (o) {{ [wave] s = Sin(i) o = Cos(s) }}"""
    nodes = list(prepared(spell(text)).graph)
    assert [node.name for node in nodes] == ["wave", "node", "wave_2", "node_2", "wave_3", "node_3"]
    assert [node.outputs[0].name for node in nodes] == ["s", "a", "s_2", "b", "s_3", "y"]


def test_the_weights_of_a_function_are_stored_once_for_all_calls():
    numbers = ", ".join(f"{number:.6f}" for number in weight(64, 64).ravel())
    text = f"""(float[N,64] x) => (float[N,64] y) {{ a = local.f(x) b = local.f(a) c = local.f(b) y = local.f(c) }}
        {HEAD} f (i) => (o) {{ w = Constant<value = float[64,64] {{{numbers}}}>() m = MatMul(i, w) o = Tanh(m) }}"""
    outcome = quantized(spell(text), samples(x=(4, 64)))
    assert sum(values.size == 64 * 64 for values in outcome.constants.values()) == 1
