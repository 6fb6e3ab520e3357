"""The quantised linears of other libraries. No library is imported: a model that uses one has imported it."""
