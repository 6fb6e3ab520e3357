"""What changes or copies a model's weights: packing, quantised copies and FP8 scales."""
