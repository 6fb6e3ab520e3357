"""Installs the simulator in every process that imports torch, as soon as that import ends."""

import importlib.util
import sys


class AfterTorch:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # a program may look for torch before it imports it
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            from tests.simgpu import aten_ops, triton_kernels

            aten_ops.install()
            triton_kernels.install()

        spec.loader.exec_module = load_and_install
        return spec


sys.meta_path.insert(0, AfterTorch())
