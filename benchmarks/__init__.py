"""The GPU check, and the models that it and the tests share."""
