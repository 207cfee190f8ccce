"""From a source to batches: the sampler, transforms and the input pipeline."""
