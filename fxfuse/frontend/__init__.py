"""Takes a call of the model to Dynamo's graphs, compiles those, and records what happened for the report."""
