import numpy as np
import onnx_ir as ir

from quantkit.backends.onnx.runtimes.weight_files import WeightFiles

MEGABYTE = 1 << 20


def tensors(values, size, reads=None):
    def lazy(value):
        def read():
            (reads if reads is not None else []).append(value)
            return ir.Tensor(np.full(size, value, np.uint8))

        return ir.LazyTensor(read, ir.DataType.UINT8, ir.Shape([size]))

    return [lazy(value) for value in values]


def assert_in_place(files, held, places):
    for tensor, (name, offset) in zip(held, places, strict=True):
        stored = np.fromfile(files.folder / name, np.uint8, tensor.nbytes, offset=offset)
        np.testing.assert_array_equal(stored, tensor.numpy())


def used(files):
    return sum(path.stat().st_size for path in files.folder.rglob("*") if path.is_file())


def test_large_weights_are_written_once_for_all_sessions():
    files, reads = WeightFiles(), []
    model = [*tensors([1, 2], MEGABYTE, reads), *tensors([3, 4], 5000, reads)]
    with files.holding(model):
        pass
    with files.holding(model[::-1]) as places:
        assert sorted(reads) == [1, 2, 3, 3, 4, 4]
        assert_in_place(files, model[::-1], places)


def test_the_oldest_weights_make_room_unless_a_session_has_them_open():
    files, source = WeightFiles(), tensors(range(8), MEGABYTE)
    with files.holding(source) as places:
        for plan in range(3):
            with files.holding(tensors([10 + plan, 20 + plan], MEGABYTE)):
                assert used(files) == 10 * MEGABYTE
        assert_in_place(files, source, places)
    for model in (tensors(range(30, 38), MEGABYTE), source):
        with files.holding(model) as places:
            assert used(files) <= 10 * MEGABYTE
            assert_in_place(files, model, places)
