"""The models, inputs and checks that both the tests and the benchmarks use. It is not a part of the package."""
