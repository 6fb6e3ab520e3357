"""What lower precision keeps between calls: quantised weights, and the history of FP8 training's scales."""
