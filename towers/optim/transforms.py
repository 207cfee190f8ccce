"""A gradient transform turns the averaged gradients, by variable, into those that the rule gets."""

from dataclasses import dataclass

import tensorflow as tf

Gradients = dict[str, tf.Tensor]


@dataclass
class ClipNorm:
    """Scales all gradients alike, so that their joint L2 norm is at most `limit`."""

    limit: float

    def __call__(self, gradients: Gradients) -> Gradients:
        scale = self.limit / tf.maximum(tf.linalg.global_norm(list(gradients.values())), self.limit)
        return {name: gradient * scale for name, gradient in gradients.items()}
