"""The variables that a heterogeneous worker owns, and CPU workers keep a copy of."""

import base64
from typing import Any

import keras
import tensorflow as tf

from tf_ps.compat import private_api
from tf_ps.jobs.job import Job
from tf_ps.ops.step.optimizers import unwrapped
from tf_ps.training.executors import stages
from tf_ps.training.executors.mailbox import Message
from tf_ps.training.executors.tracing import specs_of


def variables(model: keras.Model, job: Job) -> list[keras.Variable]:
    """The tower's, and then the optimiser's, but for the state that the table servers keep."""
    in_embed = {
        id(variable) for layer in model._split().sparse_layers for variable in layer.variables
    }
    own = [variable for variable in model.variables if id(variable) not in in_embed]
    if job.heter_workers > 1:
        return [*own, private_api.step_counter(unwrapped(model.optimizer))]
    return own + model.optimizer.variables


def pack(model: keras.Model, job: Job, x_specs: Any, **header: Any) -> Message:
    """With the specs of the inputs, for a process that has seen no batch."""
    body = [tf.convert_to_tensor(variable) for variable in variables(model, job)]
    inputs = base64.b64encode(private_api.encode_specs(x_specs)).decode()
    return Message({**header, "inputs": inputs}, private_api.encode_specs(specs_of(body)), body)


def x_specs_in(message: Message) -> Any:
    return private_api.decode_specs(base64.b64decode(message.header["inputs"]))


def assign(model: keras.Model, job: Job, message: Message, device: str, keep: Any = None) -> None:
    """`keep` is a variable to leave as it is."""
    stages.build(model, x_specs_in(message), device)
    own = variables(model, job)
    shapes = [[list(one.shape) for one in side] for side in (own, message.body)]
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"The tower and optimiser have variables of shapes {shapes[0]} here, but {shapes[1]} "
            "in the other process. Every process of the job must make the same model."
        )
    for variable, value in zip(own, message.body, strict=True):
        if variable is not keep:
            variable.assign(value)
