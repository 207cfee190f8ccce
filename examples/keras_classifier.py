"""A Keras model: towers train --model examples/keras_classifier.py:KerasClassifier"""

import keras

import towers


class KerasClassifier(towers.KerasModel):
    classes: int = 5  # Those of the built-in data; --set classes=N for yours.
    width: int = 16

    def build(self):
        net = images = keras.Input((None, None, 3))
        for filters in (self.width, 2 * self.width, 4 * self.width):
            net = keras.layers.Conv2D(filters, 3, strides=2, padding="same")(net)
            # Unlike BatchNormalization, this gives the same result on any number of towers.
            net = keras.layers.GroupNormalization(groups=2)(net)
            net = keras.layers.ReLU()(net)
        net = keras.layers.GlobalAveragePooling2D()(net)
        return keras.Model(images, keras.layers.Dense(self.classes, name="head")(net))

    def preprocess(self, pixels):
        return pixels / 127.5 - 1
