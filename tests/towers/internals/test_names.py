"""Each private name still does what it is used for. An upgrade that changes one fails here."""

import argparse

import fsspec
import keras
import numpy as np
import pytest
import tensorflow as tf

from towers.internals import keras_names, other_names
from towers.internals import tensorflow_names as names


def test_a_graph_can_be_rewired():
    with tf.Graph().as_default() as graph:
        one, two = tf.constant(1.0), tf.constant(2.0)
        with tf.compat.v1.colocate_with(one):
            copy = tf.identity(one)
        assert names.TRAINING_ATTRIBUTES[0] in copy.op.node_def.attr
        names.untie(copy.op, "/device:CPU:0")
        names.replace_input(copy.op, two)
        names.run_after(copy.op, one.op)
        with names.eager_mode():
            assert tf.executing_eagerly()
    assert "_class" not in copy.op.node_def.attr and copy.op.control_inputs == [one.op]
    assert copy.device == "/device:CPU:0" and tf.compat.v1.Session(graph=graph).run(copy) == 2


@pytest.mark.parametrize("compiles", [False, True])
def test_a_function_shows_its_nodes_and_whether_xla_runs_it(compiles):
    with tf.Graph().as_default() as graph:
        call = tf.function(lambda x: tf.sin(x), jit_compile=compiles)(tf.zeros([])).op
    assert "Sin" in {node.op for node in names.nodes_of_function(graph, call.get_attr("f").name)}
    assert names.must_compile(graph.as_graph_def().library.function[0]) == compiles


def test_onednns_product_has_the_value_and_the_gradient_of_the_usual_one():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.constant(np.arange(8, dtype=np.float32).reshape(2, 2, 2))
        usual = tf.matmul(x, x, adjoint_b=True)
        both = [(y, tf.gradients(y, x)) for y in (usual, names.onednn_product(usual.op))]
        np.testing.assert_equal(*session.run(both))
    assert isinstance(names.is_onednn_on(), bool)


def test_determinism_ends_with_its_block():
    with names.op_determinism():
        assert names.is_op_determinism_enabled()
    assert not names.is_op_determinism_enabled()


def test_tensorflows_helpers(tmp_path):
    steps = names.steps_of(tf.data.Dataset.range(4).batch(2))
    assert ["batch" in type(step).__name__.lower() for step in steps] == [True, False]
    assert names.expand_tasks_per_node("2(x2),1") == [2, 2, 1]
    assert "CPU" in {k.device_type for k in names.get_registered_kernels_for_op("Sin").kernel}
    assert (
        "traceEvents"
        in names.Timeline(tf.compat.v1.RunMetadata().step_stats).generate_chrome_trace_format()
    )
    tf.saved_model.save(tf.Module(), str(tmp_path))
    assert names.SavedModelLoader(str(tmp_path)).get_meta_graph_def_from_tags(["serve"])


def test_a_keras_optimiser_can_step_without_changing_its_variables():
    optimizer = type("Plain", (keras_names.Stateless, keras.optimizers.SGD), {})(0.5)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert keras_names.excluded_from_decay(optimizer)[1].search("dense/bias")
    optimizer.build([weight := keras.Variable(np.float32(3))])
    with keras.StatelessScope() as scope:
        optimizer.apply_one(tf.constant(2.0), weight)
    assert (float(scope.get_current_value(weight)), float(weight)) == (2, 3)
    assert [float(each) for each in optimizer.counters()] == [0, 0.5]


def test_a_nested_keras_layer_is_found_and_frozen():
    norm = keras.layers.BatchNormalization()
    network = keras.Sequential([keras.Input([2]), keras.Sequential([norm])])
    assert norm in keras_names.all_layers(network)
    vars(norm).update(keras_names.FROZEN)
    assert not norm.trainable and norm.gamma.trainable


def test_argparse_and_fsspec():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--plain")
    parser.add_argument_group("camera").add_argument("--range")
    other_names.allow_negative_values(parser)
    assert parser.parse_args(["--range", "-5:5"]).range == "-5:5"
    found = [(title, action.dest) for title, action in other_names.flags_of(parser)]
    assert found == [(None, "plain"), ("camera", "range")]
    assert other_names.as_listed(fsspec.filesystem("memory"), "memory://a/b/") == "/a/b"
