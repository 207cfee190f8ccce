import numpy as np
import pytest
import tensorflow as tf

from towers.cluster.hardware import supports_bfloat16
from towers.convolution import dft
from towers.convolution.dft_plan import Tiling, choose_tiling

v1 = tf.compat.v1


@pytest.fixture(autouse=True)
def graph():
    with tf.Graph().as_default() as graph:
        yield graph


def dft_conv2d(inputs, kernel, tiling):
    start = tuple(-((side - 1) // 2) for side in tiling.kernel)
    return dft.dft_conv2d(inputs, kernel, tiling, start, tuple(inputs.shape[1:3]))


def errors_against_conv2d(shape, tiling, dtype, known_batch=True):
    """Relative errors of the value and both gradients, against conv2d in float64."""
    random = np.random.default_rng(0)
    sizes = shape, (*tiling.kernel, shape[-1], 4), (*shape[:3], 4)
    values = [random.normal(size=size).astype(dtype.as_numpy_dtype) for size in sizes]
    inputs = v1.placeholder(dtype, shape if known_batch else (None, *shape[1:]))
    results = []
    for convolve, (x, kernel, upstream) in (
        (lambda x, k: dft_conv2d(x, k, tiling), [inputs, *map(tf.constant, values[1:])]),
        (lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"), [tf.constant(v, tf.float64) for v in values]),
    ):
        outputs = convolve(x, kernel)
        assert outputs.shape[1:] == upstream.shape[1:]
        results.append([outputs, *tf.gradients(outputs, [x, kernel], upstream)])
    with v1.Session() as session:
        ours, exact = session.run(results, {inputs: values[0]})
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours, exact, strict=True)]


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(
    ("shape", "kernel", "block"),
    [
        ((1, 1, 1, 2), (15, 15), (1, 1)),
        ((3, 7, 5, 2), (15, 15), (4, 5)),
        ((2, 21, 17, 3), (5, 5), (8, 7)),
        ((2, 9, 10, 1), (4, 6), (3, 4)),
        ((1, 6, 11, 2), (1, 13), (6, 32)),
        ((2, 20, 9, 2), (13, 13), (3, 2)),
    ],
)
def test_dft_equals_conv2d_in_value_and_gradients(shape, kernel, block, compact):
    assert max(errors_against_conv2d(shape, Tiling(kernel, block, compact), tf.float64)) < 1e-13


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 2e-6), (tf.bfloat16, 1e-2)])
def test_dft_rounds_little_and_takes_any_batch_size(dtype, tolerance, compact):
    if dtype == tf.bfloat16 and not supports_bfloat16("cpu"):
        pytest.skip("bfloat16 is refused on this CPU, where TensorFlow truncates its products")
    tiling = Tiling((15, 15), (8, 8), compact)
    assert max(errors_against_conv2d((3, 20, 17, 8), tiling, dtype, known_batch=False)) < tolerance


def test_copies_of_a_kernel_share_its_spectrum_but_not_its_gradient(graph):
    random, tiling = np.random.default_rng(0), Tiling((5, 5), (4, 4), False)
    kernel = tf.constant(random.normal(size=(5, 5, 2, 3)))
    ours, exact, products = [], [], []
    for copy in (tf.identity(kernel), tf.identity(kernel), 2 * kernel):
        inputs = tf.constant(random.normal(size=(1, 6, 7, 2)))
        before = len(graph.get_operations())
        outputs = dft_conv2d(inputs, copy, tiling)
        products.append(sum("MatMul" in op.type for op in graph.get_operations()[before:]))
        for results, y in ((ours, outputs), (exact, tf.nn.conv2d(inputs, copy, 1, "SAME"))):
            results += [y, *tf.gradients(y**2, copy)]
    assert products == [7, 5, 7]
    with v1.Session() as session:
        for found, wanted in zip(*session.run([ours, exact]), strict=True):
            np.testing.assert_allclose(found, wanted, atol=1e-10)


def test_a_kernel_can_be_used_in_several_conditions():
    kernel, inputs = tf.ones([5, 5, 1, 1], tf.float64), tf.ones([1, 3, 3, 1], tf.float64)

    def convolve():
        return dft_conv2d(inputs, kernel, Tiling((5, 5), (3, 3), False))

    total = sum(tf.cond(tf.constant(taken), convolve, convolve) for taken in (True, False))
    with v1.Session() as session:
        value, (gradient,) = session.run([total, tf.gradients(total, kernel)])
    np.testing.assert_allclose(value, 18)
    overlaps = np.array([1, 2, 3, 2, 1])
    np.testing.assert_allclose(gradient[..., 0, 0], 2 * np.outer(overlaps, overlaps))


def test_tiling_is_chosen_only_where_it_pays():
    assert choose_tiling((80, 32), (15, 15), 64, 1024, 30).compact
    assert not choose_tiling((320, 128), (5, 5), 64, 64, 30).compact
    assert choose_tiling((1, 1), (15, 15), 1, 1, 30) is not None
    assert choose_tiling((640, 256), (5, 5), 1, 32, 30) is None
    assert choose_tiling((56, 56), (3, 3), 64, 64, 30) is None
    assert choose_tiling((80, 32), (1, 1), 1024, 1, 30) is None
    assert choose_tiling((640, 256), (5, 5), 32, 32, 30) is None
    assert choose_tiling((640, 256), (5, 5), 32, 32, 18) is not None
