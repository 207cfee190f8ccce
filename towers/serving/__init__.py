"""An HTTP server for exports, which speaks TensorFlow Serving's REST protocol."""
