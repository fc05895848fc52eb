"""If one of these fails, Keras or TensorFlow has changed a private member that tf_ps uses."""

import keras
import pytest
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.compat.patching import patched


def test_the_outermost_layer_and_the_symbolic_scope_are_visible_from_a_call():
    seen = []

    class Spy(keras.Layer):
        def call(self, x):
            seen.append((private_api.outermost_layer(), private_api.in_symbolic_scope()))
            return x

    spy = Spy()
    model = keras.Sequential([keras.Input((1,)), keras.Sequential([spy])])
    assert seen[0][1]
    model(tf.ones([1, 1]))
    assert seen[-1] == (model, False)
    with private_api.as_outermost(model):
        spy(tf.ones([1, 1]))
    assert seen[-1] == (model, False)
    assert private_api.outermost_layer() is None
    assert spy in private_api.all_layers(model)


def test_the_methods_that_tf_ps_overrides_exist():
    for cls, names in private_api.OVERRIDDEN.items():
        assert [name for name in names if not hasattr(cls, name)] == []
    with pytest.raises(ValueError, match="compile"):
        private_api.check_compiled(keras.Sequential(), "fit")


def test_functional_models_are_recognised():
    x = keras.Input((1,))
    assert type(keras.Model(x, x + 1)) is private_api.Functional
    assert private_api.functional_init_arguments((x,), {"outputs": x})
    assert not private_api.functional_init_arguments((), {"name": "x"})


def test_the_graph_around_a_branch_is_found():
    graphs = []

    def branch():
        graphs.extend([private_api.trace(), private_api.trace(through_control_flow=True)])

    outer = tf.function(lambda x: tf.cond(x, branch, lambda: None)).get_concrete_function(
        tf.constant(True)
    )
    assert graphs[0] is not graphs[1]
    assert graphs[1] is outer.graph
    assert private_api.trace() is None


def test_saving_hooks_can_tell_their_file_and_their_caller(tmp_path):
    seen = []

    class Spy(keras.Layer):
        def call(self, x):
            return x

        def save_own_variables(self, store):
            seen.append(private_api.file_being_saved())

        def load_own_variables(self, store):
            seen.append(private_api.is_loading_a_model())

    model = keras.Sequential([keras.Input((1,)), Spy()])
    paths = [str(tmp_path / name) for name in ("m.keras", "m.weights.h5")]
    model.save(paths[0])
    model.save_weights(paths[1])
    keras.models.load_model(paths[0], {"Spy": Spy}).load_weights(paths[0])
    assert seen == [*paths, True, False]


def test_the_stack_shows_a_tapes_sources_and_the_model_that_is_being_cloned():
    seen, weight = [], tf.Variable(1.0)

    @tf.custom_gradient
    def spy(x):
        return x * 1, lambda gradient: seen.append(private_api.gradient_sources()) or gradient

    with tf.GradientTape() as tape:
        y = spy(weight * 1)
    tape.gradient(y, {"weight": weight})
    assert seen.pop()[0][0] is weight

    def clone(layer):
        seen.append((private_api.model_being_cloned(), private_api.notes_of_model_being_made()))
        return layer

    model = keras.Sequential([keras.layers.Identity(), keras.layers.Identity()])
    for _ in range(2):
        keras.models.clone_model(model, clone_function=clone)
    models, notes = zip(*seen, strict=True)
    assert set(models) == {model}
    assert notes[0] is notes[1] is not notes[2] is notes[3]
    assert private_api.notes_of_model_being_made() is None


def test_added_losses_masks_and_logits_are_found():
    layer = keras.layers.Dense(1, "sigmoid", activity_regularizer="l2", kernel_regularizer="l2")
    model = keras.Sequential([keras.layers.Masking(), layer])
    notes = private_api.notes_on(model(tf.ones([1, 2, 1])))
    assert sorted(notes) == ["_keras_logits", "_keras_mask"]
    assert len(private_api.take_added_losses(model)) == len(model.losses) == 1


def test_a_loss_is_computed_and_tracked():
    model = keras.Sequential([keras.layers.Identity()])
    model.compile(loss="mse")
    loss = private_api.training_loss(model, None, tf.ones([1, 1]), tf.fill([1, 1], 3.0), None)
    private_api.track_loss(model, loss, 1)
    private_api.track_loss(model, 0.0, 3)
    assert model.get_metrics_result() == {"loss": 1}


def test_layers_can_be_frozen_for_a_while_and_xla_switched_off():
    model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    model.compile("sgd", "mse", jit_compile=True)
    model.layers[0].beta.trainable = False
    with patched(private_api.not_trainable(model.layers)):
        assert not model.trainable_weights and not model.layers[0].trainable
    assert [weight.name for weight in model.trainable_weights] == ["gamma"]
    vars(model)[private_api.JIT_FLAG] = False
    assert not model.jit_compile


def test_what_the_loops_under_a_strategy_borrow_from_keras():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    optimizer = keras.optimizers.AdamW(0.5)
    model.compile(optimizer, "mse", metrics=["mae"])
    assert private_api.is_fully_built(model, False) and not private_api.is_fully_built(model, True)
    private_api.build_compiled_parts(model, tf.ones([1, 1]), tf.ones([1, 1]))
    assert private_api.is_fully_built(model, True)
    assert private_api.restored_epoch(model) is None
    private_api.resume_at(model, 1)
    assert model.fit(tf.ones([1, 1]), tf.ones([1, 1]), epochs=2, verbose=0).epoch == [1]
    assert hasattr(keras.layers.BatchNormalization, private_api.MOMENTS)
    assert hasattr(optimizer, private_api.CLIP) and hasattr(
        optimizer, private_api.SUM_OVER_REPLICAS
    )
    assert [private_api.validates(model, epoch, 2) for epoch in (0, 1)] == [False, True]
    assert private_api.metrics_in_order(model, {"mae": 2, "loss": 1}) == [1, 2]

    assert private_api.step_counter(optimizer) is optimizer.iterations
    assert private_api.learning_rate_of(optimizer) == 0.5
    assert not private_api.excludes_from_weight_decay(optimizer)
    optimizer = keras.optimizers.AdamW()  # one that is not built
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert private_api.excludes_from_weight_decay(optimizer)

    x = tf.ones([10, 1])
    (kept, _, _), (held_out, _, _) = private_api.train_validation_split((x, x, None), 0.2)
    assert (len(kept), len(held_out)) == (8, 2) and private_api.are_arrays(x)
    adapter = private_api.data_adapter(x, batch_size=5)
    assert (adapter.num_batches, adapter.batch_size) == (2, 5)
    assert private_api.replica_specs(tf.TensorSpec([5, 1])) == tf.TensorSpec([None, 1])
    assert private_api.potentially_ragged_concat([x, x]).shape == (20, 1)


def test_specs_survive_as_bytes():
    specs = ({"a": tf.RaggedTensorSpec([None, None], tf.int64)}, [None, tf.TensorSpec([None, 2])])
    assert private_api.decode_specs(private_api.encode_specs(specs)) == specs
