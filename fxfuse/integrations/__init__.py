"""The code that is specific to other libraries, such as transformers and PEFT."""
